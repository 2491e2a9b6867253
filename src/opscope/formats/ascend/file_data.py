"""What one file of an export can give. CSV, JSON and database each hold some of the same events."""

# ruff: noqa: RUF009 - every call here makes a dataclass field

from __future__ import annotations

import re
from dataclasses import dataclass, field

import numpy as np

from opscope.formats.cells import normalise
from opscope.trace.model import BEFORE, NEVER, KernelKind, Kernels, Steps
from opscope.trace.table import Column, Table, column

NOT_A_KERNEL = 255  # waits, events and the like

_COMPUTE_TASK = re.compile(r"(?:kernel)?(?:aicore|aivec|aiv|aicpu|mixai[cv]).*|dsa.*|dvpp.*")
_OTHER_TASK = re.compile(
    r".*(?:event|notify|profil|placeholder|writevalue|writeback|sdma|rdma|label|model|stream"
    r"|maintenance|mstx|msproftx|fftsplus|starscommon|memwrite|memwait|invalid).*"
)


@dataclass(eq=False)
class Spans(Table):
    """The host's ranges at every depth: operators, annotations and calls into CANN."""

    begin_ns: Column = column(np.int64)
    end_ns: Column = column(np.int64)
    name: Column = column(np.int32, 0)
    thread: Column = column(np.int64, 0)
    site: Column = column(np.int32, 0)
    sequence: Column = column(np.int64)  # autograd's number, shared by forward and backward


@dataclass(eq=False)
class Readings(Table):
    """The totals of one component, such as PyTorch's pool, after an event."""

    time_ns: Column = column(np.int64)
    component: Column = column(np.int32, 0)
    device: Column = column(np.int32, 0)
    allocated: Column = column(np.int64)
    reserved: Column = column(np.int64)


@dataclass(eq=False)
class Allocations(Table):
    size: Column = column(np.int64, 0)
    name: Column = column(np.int32, 0)  # of the operator that allocated it
    device: Column = column(np.int32, 0)
    stream: Column = column(np.int64, 0)
    alloc_ns: Column = column(np.int64, BEFORE)
    free_ns: Column = column(np.int64, NEVER)
    # The pool's totals just after the allocation, and just after the free.
    allocated_at_alloc: Column = column(np.int64)
    reserved_at_alloc: Column = column(np.int64)
    allocated_at_free: Column = column(np.int64)
    reserved_at_free: Column = column(np.int64)


@dataclass(eq=False)
class FileData:
    """Text columns refer to the strings of the Trace being built."""

    kernels: Kernels = field(default_factory=Kernels)
    launch_threads: Column = field(default_factory=lambda: np.zeros(0, np.int64))  # one a kernel
    spans: Spans = field(default_factory=Spans)
    steps: Steps = field(default_factory=Steps)
    readings: Readings = field(default_factory=Readings)
    allocations: Allocations = field(default_factory=Allocations)
    complete: bool = True
    caveats: list[str] = field(default_factory=list)
    rounded: str = ""  # a time whose digits a spreadsheet dropped: only the order is left


def task_kind(task_type: str, name: str) -> int:
    """The kind of a row in a list of all device tasks, or NOT_A_KERNEL."""
    kind, label = normalise(task_type), normalise(name)
    if label.startswith(("memcpy", "memset")):
        return KernelKind.COPY
    if label.startswith(("hcom", "hccl")) or kind in ("hccl", "communication"):
        return NOT_A_KERNEL  # parts of a collective, which is listed whole elsewhere
    if _COMPUTE_TASK.fullmatch(kind.replace("vectorcore", "vec")):
        return KernelKind.COMPUTE
    unnamed = label in (kind, "", "na") or re.fullmatch(r"[A-Z_ ]{8,}", name)  # as "EVENT_WAIT"
    named_as_other = _OTHER_TASK.fullmatch(label) and " " in name  # as "Notify Wait"
    if _OTHER_TASK.fullmatch(kind) or unnamed or named_as_other or label in ("sdma", "rdmasend"):
        return NOT_A_KERNEL
    return KernelKind.COMPUTE


def first_release(release: Column, active_release: Column) -> Column:
    """A release is recorded twice, and the allocated total falls at the first record."""
    active_first = (release < 0) | ((active_release >= 0) & (active_release < release))
    return np.where(active_first, active_release, release)


def or_unknown(values: Column) -> Column:
    """-1 in place of a blank and of 4294967295, which stands for none."""
    return np.where((values < 0) | (values == 2**32 - 1), -1, values)
