"""The Trace and its tables.

Times are integer nanoseconds, never negative, on one clock for the whole trace. A block is live
at `t` when `alloc_ns <= t < free_ns`, so the memory events of one device need distinct times
wherever their order matters. A column that refers to another table holds a row number, or -1.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from opscope.log.codes import Origin, Role
from opscope.trace.sites import Site
from opscope.trace.table import Column, Pool, Table, column, text_column

BEFORE = -1  # the time of whatever happened before the trace began
NEVER = 2**62  # the time of whatever had not happened when it ended
WORKSPACE = "workspace"  # the category of what torch keeps for cuBLAS, which is never a tensor


class KernelKind(IntEnum):
    COMPUTE = 0
    COMMUNICATION = 1
    COPY = 2  # copies and fills


class Layout(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in elements; None for a tensor with no plain storage
    itemsize: int = 0
    device: str = ""

    @property
    def nbytes(self) -> int:
        """Of its elements, even where they overlap. It is capped, to fit in a column."""
        return min(math.prod(self.shape) * self.itemsize, NEVER)

    def describe(self) -> str:
        """As in `float32[256, 4000]`."""
        return f"{self.dtype}{list(self.shape)}"


def _process() -> Any:
    return column(np.int32, 0, "processes")


def _site() -> Any:
    return column(np.int32, 0, "sites")


def _op() -> Any:
    return column(np.int32, -1, "ops")


@dataclass(eq=False)
class Ops(Table):
    """Top-level operators. Those of one thread are in order of their begin."""

    begin_ns: Column = column(np.int64)
    end_ns: Column = column(np.int64, NEVER)  # NEVER: still in flight
    name: Column = text_column()
    site: Column = _site()
    thread: Column = column(np.int64, 0)
    process: Column = _process()
    builds_graph: Column = column(np.bool_, 0)  # it added nodes to the autograd graph
    phase: Column = text_column()  # such as "forward": see analysis/phases.py


@dataclass(eq=False)
class Accesses(Table):
    """The tensors that operators touched, in order of `op`: inputs first, then outputs."""

    op: Column = _op()
    block: Column = column(np.int32, -1, "blocks")  # -1: no plain storage, or an empty one
    role: Column = column(np.uint8, 0)  # a Role; those below Role.VIEW touch the data
    layout: Column = column(np.int32, 0, "layouts")
    offset: Column = column(np.int64, 0)  # in elements, from the start of the block


@dataclass(eq=False)
class Values(Table):
    """Fingerprints of what operators wrote, and of inputs that none was seen to write.

    The statistics leave out elements that are not finite, or are above 1e17 as masks are.
    """

    time_ns: Column = column(np.int64)
    op: Column = _op()
    block: Column = column(np.int32, -1, "blocks")  # -1: the number that `item()` gave
    layout: Column = column(np.int32, 0, "layouts")
    role: Column = column(np.uint8, Role.OUTPUT)  # READ for such an input
    hash: Column = column(np.int64, 0)  # of the elements in their logical order
    norm: Column = column(np.float32, 0)
    mean: Column = column(np.float32, 0)
    nonfinite: Column = column(np.int32, 0)
    # Onto fixed random directions. Between two tensors, each differs by about their distance.
    projection_0: Column = column(np.float32, 0)
    projection_1: Column = column(np.float32, 0)
    projection_2: Column = column(np.float32, 0)
    projection_3: Column = column(np.float32, 0)
    process: Column = _process()


@dataclass(eq=False)
class Arguments(Table):
    """The scalar arguments of the operators that have values, and the "random state" drawn from."""

    op: Column = _op()
    name: Column = text_column()
    hash: Column = column(np.int64, 0)
    number: Column = column(np.float32, 0)  # the mean of a list
    text: Column = text_column()
    process: Column = _process()


@dataclass(eq=False)
class Blocks(Table):
    """Allocations, in no particular order."""

    size: Column = column(np.int64, 0)  # requested bytes
    device: Column = text_column()
    address: Column = column(np.uint64, 0)  # 0: unknown
    alloc_ns: Column = column(np.int64, BEFORE)
    free_ns: Column = column(np.int64, NEVER)
    site: Column = _site()
    free_site: Column = _site()
    op: Column = _op()  # the operator that allocated it
    process: Column = _process()
    stream: Column = column(np.int64, 0)
    origin: Column = column(np.uint8, Origin.ALLOCATED)
    category: Column = text_column()  # "parameter", a user's label and so on; "" if unknown
    module: Column = text_column()  # the module that owns it, if not the one that allocated it
    phase: Column = text_column()  # the one in which it was allocated
    serial: Column = column(np.int64)  # the recorder's number for it, which notes refer to


@dataclass(eq=False)
class Segments(Table):
    """What a caching allocator reserved from the driver. Blocks lie inside segments."""

    size: Column = column(np.int64, 0)
    device: Column = text_column()
    address: Column = column(np.uint64, 0)
    alloc_ns: Column = column(np.int64, BEFORE)
    free_ns: Column = column(np.int64, NEVER)
    site: Column = _site()
    process: Column = _process()
    stream: Column = column(np.int64, 0)
    expandable: Column = column(np.bool_, 0)  # a mapped range: it joins the ranges next to it
    pool: Column = column(np.int64, 0)  # 0, or a private pool: a MemPool's or a CUDA graph's
    serial: Column = column(np.int64)  # the recorder's number for it, which notes refer to


@dataclass(eq=False)
class Levels(Table):
    """Totals for one process and device as the source reported them, in order of time.

    -1 means not reported in this row. Where a device has any `allocated`, that is its memory
    curve, in place of the sum of its blocks.
    """

    time_ns: Column = column(np.int64)
    device: Column = text_column()
    process: Column = _process()
    allocated: Column = column(np.int64)
    reserved: Column = column(np.int64)
    driver: Column = column(np.int64)  # all that the driver counts as used


@dataclass(eq=False)
class Kernels(Table):
    begin_ns: Column = column(np.int64)
    end_ns: Column = column(np.int64)
    name: Column = text_column()
    kind: Column = column(np.uint8, KernelKind.COMPUTE)
    type: Column = text_column()  # the vendor's operator type
    device: Column = text_column()
    stream: Column = column(np.int64)
    op: Column = _op()
    launch_ns: Column = column(np.int64)
    task_id: Column = column(np.int64)
    batch_id: Column = column(np.int64)
    process: Column = _process()


@dataclass(eq=False)
class Steps(Table):
    """Completed steps, in order for each process. They count from 0 unless the source numbers."""

    begin_ns: Column = column(np.int64)
    end_ns: Column = column(np.int64)
    number: Column = column(np.int64)
    process: Column = _process()

    def of(self, process: int) -> Steps:
        return self.take(self.process == process)

    def rows_at(self, time_ns: Column) -> Column:
        """The row that each time is in, or -1. The steps must be those of one process."""
        rows = np.searchsorted(self.begin_ns, time_ns, "right") - 1
        return np.where(time_ns < np.append(self.end_ns, BEFORE)[rows], rows, -1)


@dataclass(eq=False)
class StepMemory(Table):
    """The recorder's summary of each step and device. It outlives detail dropped for space."""

    time_ns: Column = column(np.int64)  # the end of the step
    step: Column = column(np.int64)
    device: Column = text_column()
    allocated: Column = column(np.int64)
    peak: Column = column(np.int64)  # the highest level since the row before
    process: Column = _process()


@dataclass(eq=False)
class HostMemory(Table):
    """Samples of each process's host memory, in order of time. Sizes are bytes, or -1 if unknown.

    log/host.py says what each column holds.
    """

    time_ns: Column = column(np.int64)
    anonymous: Column = column(np.int64)
    file_backed: Column = column(np.int64)
    shared: Column = column(np.int64)
    swapped: Column = column(np.int64)
    private: Column = column(np.int64)
    peak_resident: Column = column(np.int64)
    cgroup_used: Column = column(np.int64)
    cgroup_limit: Column = column(np.int64)
    machine_used: Column = column(np.int64)
    machine_total: Column = column(np.int64)
    oom_kills: Column = column(np.int64)
    tensors: Column = column(np.int64)
    numpy: Column = column(np.int64)
    python: Column = column(np.int64)
    pinned: Column = column(np.int64)
    malloc_free: Column = column(np.int64)
    allocated: Column = column(np.int64)
    warm_up: Column = column(np.int64)
    allocations: Column = column(np.int64)
    steps: Column = column(np.int64)
    process: Column = _process()


@dataclass(eq=False)
class Marks(Table):
    time_ns: Column = column(np.int64)
    name: Column = text_column()
    process: Column = _process()


@dataclass(eq=False)
class Ooms(Table):
    """Allocations that failed."""

    time_ns: Column = column(np.int64)
    size: Column = column(np.int64)
    device: Column = text_column()
    device_free: Column = column(np.int64)  # what the driver had left
    stream: Column = column(np.int64, 0)
    site: Column = _site()
    op: Column = _op()
    process: Column = _process()
    pool: Column = column(np.int64, 0)  # the one that was asked, as in Segments
    limit: Column = column(np.int64)  # the most that the process was allowed to reserve


@dataclass(eq=False)
class OmittedOps(Table):
    """Totals of the operators that were left out of `ops` in folded spans."""

    name: Column = text_column()
    calls: Column = column(np.int64, 0)
    duration: Column = column(np.int64, 0)  # in nanoseconds
    allocated: Column = column(np.int64, 0)  # by any operator of this name, in omitted blocks
    process: Column = _process()


@dataclass(eq=False)
class OmittedBlocks(Table):
    """How many short-lived blocks each site made and freed in a stretch of a folded span."""

    begin_ns: Column = column(np.int64)
    end_ns: Column = column(np.int64)
    site: Column = _site()
    count: Column = column(np.int64, 0)
    process: Column = _process()


@dataclass(eq=False)
class FoldedLevels(Table):
    """A process's highest level in each stretch of a folded span, omitted blocks included."""

    begin_ns: Column = column(np.int64)
    end_ns: Column = column(np.int64)
    device: Column = text_column()
    highest: Column = column(np.int64, 0)
    process: Column = _process()


class Note(NamedTuple):
    """Evidence that only the live process could gather, such as a holder scan or a failed check."""

    kind: str
    time_ns: int
    process: int
    data: dict[str, Any]
    site: int = 0


class Hardware(NamedTuple):
    """The card behind a device's name, whose index is relative to what a process may see."""

    uuid: str = ""
    capacity: int | None = None  # bytes


@dataclass
class Process:
    pid: int | None = None
    rank: int | None = None
    host: str = ""
    parent_pid: int | None = None
    command: list[str] = field(default_factory=list)
    state: str = "finished"  # or "running", or "died": it ended without closing its log
    exit_status: int | None = None  # minus the signal's number if one killed it
    begin_ns: int = 0
    end_ns: int = 0  # of its last event
    detail_from_ns: int = 0  # earlier events were dropped for space, but for the blocks left live
    # The spans of a long log of which only a summary is held. log/reader/fold.py says what it has.
    folded: list[tuple[int, int]] = field(default_factory=list)
    folder: str = ""  # of its log, in a recording
    step_source: str = ""  # "explicit", "optimizer", "loop" or "profiler"; "" without steps
    dropped: int = 0
    damaged: bool = False  # some of its log is missing or unreadable
    engine: str = ""
    world_size: int | None = None
    features: list[dict[str, Any]] = field(default_factory=list)  # the negotiated table
    hardware: dict[str, Hardware] = field(default_factory=dict)  # by device, where it is known

    @property
    def marks_steps(self) -> bool:
        """Whether its steps are on record, and not inferred from a loop."""
        return self.step_source not in ("", "loop")


@dataclass(eq=False)
class Trace:
    format: str
    path: str = ""
    complete: bool = True
    timed: bool = True  # False: times only give the order of events
    # What the source holds, even if the tables are empty. An analysis that lacks one says so:
    # "allocations", "stacks", "operators", "accesses", "segments", "kernels", "check",
    # "holders" (scans of what refers to a block) and "endings" (how each process ended).
    features: set[str] = field(default_factory=set)
    caveats: list[str] = field(default_factory=list)  # one sentence each, shown in the report
    counts: dict[str, int] = field(default_factory=dict)  # those that the tables cannot give
    processes: list[Process] = field(default_factory=list)  # empty only if there are no events
    notes: list[Note] = field(default_factory=list)

    strings: Pool = field(default_factory=lambda: Pool(""))
    sites: Pool = field(default_factory=lambda: Pool(Site()))
    layouts: Pool = field(default_factory=lambda: Pool(Layout("", (), None)))

    ops: Ops = field(default_factory=Ops)
    accesses: Accesses = field(default_factory=Accesses)
    values: Values = field(default_factory=Values)
    arguments: Arguments = field(default_factory=Arguments)
    blocks: Blocks = field(default_factory=Blocks)
    # Allocated from the driver, past the device's pools. No peak includes them.
    driver_blocks: Blocks = field(default_factory=Blocks)
    segments: Segments = field(default_factory=Segments)
    levels: Levels = field(default_factory=Levels)
    kernels: Kernels = field(default_factory=Kernels)
    steps: Steps = field(default_factory=Steps)
    step_memory: StepMemory = field(default_factory=StepMemory)
    host_memory: HostMemory = field(default_factory=HostMemory)
    marks: Marks = field(default_factory=Marks)
    ooms: Ooms = field(default_factory=Ooms)
    omitted_ops: OmittedOps = field(default_factory=OmittedOps)
    omitted_blocks: OmittedBlocks = field(default_factory=OmittedBlocks)
    folded_levels: FoldedLevels = field(default_factory=FoldedLevels)

    def tables(self) -> dict[str, Table]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Table)}

    @property
    def is_recording(self) -> bool:
        """Whether opscope made it. Other tools' files do not say how a program ended."""
        return "endings" in self.features

    @property
    def has_allocations(self) -> bool:
        return "allocations" in self.features or len(self.blocks) > 0

    def op_count(self) -> int:
        """With those that folding left out."""
        return len(self.ops) + int(self.omitted_ops.calls.sum())

    def block_count(self) -> int:
        return len(self.blocks) + int(self.omitted_blocks.count.sum())

    def folded_spans(self) -> list[tuple[int, int]]:
        return sorted(span for process in self.processes for span in process.folded)

    def span(self) -> tuple[int, int]:
        """The times of the first and the last event."""
        times = [t for p in self.processes for t in (p.begin_ns, p.end_ns) if t]
        if len(times) < 2 * max(len(self.processes), 1):
            for table in self.tables().values():
                for name, values in table.columns().items():
                    if name.endswith("_ns") and len(real := values[is_time(values)]):
                        times += [int(real.min()), int(real.max())]
        return min(times, default=0), max(times, default=0)


def is_time(values: Column) -> Column:
    return (values > BEFORE) & (values < NEVER)
