"""The rows of a dump, in the one form that every generation of the file is read into."""

# ruff: noqa: RUF009 - every call here makes a dataclass field

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from opscope.formats.cells import MISSING
from opscope.trace.model import Layout
from opscope.trace.table import Column, Table, column


class Kind(IntEnum):
    OTHER = 0
    MALLOC = 1
    FREE = 2
    READ = 3
    WRITE = 4
    READ_OR_WRITE = 5
    OP_BEGIN = 6
    OP_END = 7
    LAUNCH = 8
    KERNEL_BEGIN = 9
    KERNEL_END = 10
    MARK = 11
    RANGE_BEGIN = 12
    RANGE_END = 13
    STEP_END = 14
    OOM = 15
    SNAPSHOT = 16


class Allocator(IntEnum):
    NONE = 0
    HAL = 1  # the driver
    HOST = 2
    PTA = 3  # PyTorch's caching allocator. This and those below are pools.
    WORKSPACE = 4
    ATB = 5
    MINDSPORE = 6


@dataclass(eq=False)
class Events(Table):
    time_ns: Column = column(np.int64)
    serial: Column = column(np.int64)
    kind: Column = column(np.uint8, Kind.OTHER)
    allocator: Column = column(np.uint8, Allocator.NONE)
    name: Column = column(np.int32, 0)
    process: Column = column(np.int64, 0)  # the pid at first, then a row of Trace.processes
    thread: Column = column(np.int64, 0)
    device: Column = column(np.int32, 0)
    address: Column = column(np.uint64, 0)  # of a kernel: its stream and task
    size: Column = column(np.int64, MISSING)
    used: Column = column(np.int64, MISSING)  # a pool's own counters, after the event
    total: Column = column(np.int64, MISSING)
    detail: Column = column(np.int32, 0)  # a block's category, or an access's layout
    shadow: Column = column(np.bool_, 0)  # made up by the tool, as are the frees at exit
    site: Column = column(np.int32, 0)

    def of(self, *kinds: Kind) -> Events:
        return self.take(np.isin(self.kind, kinds))


def operator_name(name: str) -> str:
    """`torch._ops.aten.add.Tensor` is `aten::add.Tensor`, as in a recording."""
    match = re.fullmatch(r"(?:torch\._?ops\.(\w+)|(aten))\.(.+?)(?:\.default)?", name)
    return f"{match[1] or match[2]}::{match[3]}" if match else name


def layout(dtype: str, shape: str, device: str = "") -> Layout:
    """From text like `torch.float32` and `torch.Size([2, 3])`. The tool records no strides."""
    dtype = re.sub(r"^(?:torch\.|acl_)", "", dtype.strip().lower())
    bits = re.search(r"\d{1,3}", dtype)
    itemsize = int(bits[0]) // 8 if bits else {"bool": 1, "float": 4, "double": 8}.get(dtype, 0)
    return Layout(dtype, tuple(map(int, re.findall(r"\d{1,18}", shape))), None, itemsize, device)
