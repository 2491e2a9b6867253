"""What the analyses give. Field names are the keys of `report --json`: add, never rename."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from msgspec import Struct

from opscope.trace.sites import Frame

SEVERITIES = ("error", "warning", "advice")


class Place(Struct, frozen=True):
    file: str
    line: int


class Related(Struct, frozen=True):
    role: str
    file: str
    line: int


def place(frame: Frame | None) -> Place | None:
    return Place(frame.file, frame.line) if frame else None


def related(*pairs: tuple[str, Frame | None]) -> list[Related]:
    """The distinct (role, frame) pairs whose frame is known."""
    return list(dict.fromkeys(Related(role, f.file, f.line) for role, f in pairs if f))


class Edit(Struct, frozen=True):
    """A change to the statements on some lines. Numbers are those before any edit is made."""

    action: str  # "add" `code` after them, "wrap" them in `code`, "move" them, or "remove" them
    file: str
    first_line: int
    last_line: int
    code: str = ""
    before_line: int | None = None  # where they move to


class Finding(Struct, kw_only=True):
    kind: str
    severity: str
    message: str
    rank: int | None = None
    location: Place | None = None
    related: list[Related] = []
    op: str | None = None
    holder: str | None = None
    bytes: int = 0
    bytes_per_step: int = 0
    remedy: str | None = None
    edits: list[Edit] = []  # the remedy, for a tool to apply
    device: str | None = None
    ranks: list[int] = []  # every rank that has this finding
    time_ns: int | None = None  # when it first happened, on the clock of `Source.begin_ns`
    evidence: dict[str, Any] = {}  # plain values, shown as "key: value"
    blocks: list[int] = []  # rows of the blocks table that it is about, at most MAX_FINDING_BLOCKS


MAX_FINDING_BLOCKS = 200


def one_per_cause(
    findings: Iterable[Finding], cause: Callable[[Finding], Hashable]
) -> list[Finding]:
    """The first finding of each cause, with the ranks of them all: processes run the same code."""
    firsts: dict[Hashable, Finding] = {}
    for finding in findings:
        first = firsts.setdefault(cause(finding), finding)
        ranks = {*first.ranks, *finding.ranks, finding.rank}
        first.ranks = sorted(rank for rank in ranks if rank is not None)
    return list(firsts.values())


class ExplainedGrowth(Struct, kw_only=True):
    """Memory that grew and is no leak."""

    reason: str
    location: Place | None = None
    holder: str | None = None
    bytes: int = 0
    bytes_per_step: int = 0
    device: str | None = None
    rank: int | None = None


class ShapeBytes(Struct):
    shape: str  # as in "float32[256, 4000]"
    blocks: int
    bytes: int


class LineBytes(Struct):
    file: str  # "" with line 0 for memory whose line is unknown
    line: int
    bytes: int
    blocks: int = 0
    inside: list[LineBytes] = []  # the largest lines of the libraries that this one called
    shapes: list[ShapeBytes] = []  # the largest of its blocks', as their first operator saw them
    phase: str = ""  # for a line `inside`, which has a row for each phase that it ran in


class OpCost(Struct):
    name: str
    calls: int
    time_ns: int
    allocated_bytes: int


class StepRatio(Struct):
    """How low memory fell within one step, against how high it rose."""

    step: int
    min_bytes: int
    max_bytes: int
    ratio: float


class Device(Struct, kw_only=True):
    peak_allocated_bytes: int
    peak_reserved_bytes: int | None = None
    peak_driver_bytes: int | None = None
    capacity_bytes: int | None = None
    final_allocated_bytes: int = 0
    peak_time_ns: int | None = None  # since the trace began
    peak_step: int | None = None
    peak_op: str | None = None
    peak_location: Place | None = None
    approximate: bool = False
    lower_bound: bool = False  # the Python engine does not see what operators use inside
    by_category: dict[str, int] = {}
    by_module: dict[str, int] = {}
    by_scope: dict[str, int] = {}
    by_phase: dict[str, int] = {}  # by the phase in which the memory was allocated
    by_line: list[LineBytes] = []
    timeline: list[int] = []  # the highest level in equal shares of the time that had events
    step_ratios: list[StepRatio] = []  # the lowest and the highest


class Host(Struct, kw_only=True):
    """Host memory, summed over processes. A forked one adds only the pages that are its own."""

    name: str = ""  # in a job on several hosts: the fullest, which the figures are of
    peak_resident_bytes: int
    final_resident_bytes: int = 0
    limit_bytes: int | None = None  # the cgroup's, if it has one
    machine_bytes: int | None = None
    peak_cgroup_bytes: int | None = None
    by_kind: dict[str, int] = {}  # divides the peak, largest first
    timeline: list[int] = []  # the highest level in equal shares of the time


class WhatIf(Struct, kw_only=True):
    """A change to the program, or several joined by "+", and the peak that it would give."""

    change: str
    device: str
    peak_allocated_bytes: int
    saved_bytes: int
    cost: str
    how: str
    cheapest_that_fits: bool = False  # the budget, or after an OOM the memory that there was
    begin_ns: int = 0
    end_ns: int = 0
    timeline: list[int] = []  # the highest level in equal shares of the time between those two


class KernelCost(Struct):
    name: str
    calls: int
    time_ns: int


class DeviceTime(Struct, kw_only=True):
    """Wall time on one device, from its first task to its last, and what filled it."""

    span_ns: int
    compute_ns: int
    communication_ns: int
    exposed_communication_ns: int  # with no compute beside it
    copy_ns: int
    idle_ns: int
    by_kernel: list[KernelCost] = []
    by_op: list[KernelCost] = []
    by_stream: list[KernelCost] = []


class LineTime(Struct):
    file: str
    line: int
    activity: str  # a key of `StepTime.by_activity`
    time_ns: int
    after: Place | None = None  # the last operator's line: the time may be anywhere between the two


class StepTime(Struct, kw_only=True):
    """A typical step on the host's clock. The phases add up to it, and so do the activities."""

    typical_ns: int
    steps: int = 0  # of which this is the mean
    by_phase: dict[str, int] = {}  # "other" is Python between two passes of the loop
    by_activity: dict[str, int] = {}  # operators, python, data, collectives and device_waits
    by_line: list[LineTime] = []  # the longest
    host_only: bool = False  # on an accelerator, an operator's time is that of its launch
    rank: int | None = None  # in a job, the one that the others wait for


class Source(Struct, kw_only=True):
    format: str
    complete: bool
    path: str = ""
    begin_ns: int = 0
    duration_ns: int | None = None


class Counts(Struct):
    ops: int = 0
    allocations: int = 0
    frees: int = 0
    steps: int = 0
    kernels: int = 0
    kernel_time_ns: int = 0
    oom_events: int = 0
    dropped: int = 0


class ProcessSummary(Struct, kw_only=True):
    pid: int | None
    rank: int | None
    host: str = ""
    state: str = "finished"
    exit_status: int | None = None
    engine: str = ""
    step_source: str = ""
    features: list[dict[str, Any]] = []


class RankSummary(Struct, kw_only=True):
    rank: int
    host: str = ""
    state: str = "finished"  # as for a process, or "detached", "missing" or "unreadable"
    steps: int = 0
    peak_allocated_bytes: dict[str, int] = {}
    peak_resident_bytes: int | None = None  # host memory, with its workers'
    findings: int = 0
    outlier_bytes: int = 0  # how far its peak is above the typical rank's, if that is far
    outlier_lines: list[LineBytes] = []  # for an outlier: its bytes above the typical rank's
    restarts: int = 0  # the other fields are those of its last attempt
    failure: str | None = None  # as in "was killed by SIGKILL" or "raised ValueError"
    failure_location: Place | None = None
    first_to_die: bool = False
    followed: bool = False  # it failed because another rank had


class Report(Struct, kw_only=True):
    schema: int = 1
    source: Source
    counts: Counts
    devices: dict[str, Device] = {}
    host: Host | None = None  # None where it was not sampled
    processes: list[ProcessSummary] = []
    ranks: list[RankSummary] = []
    findings: list[Finding] = []
    explained_growth: list[ExplainedGrowth] = []
    what_if: list[WhatIf] = []
    suppressed: int = 0
    operators: list[OpCost] = []
    step_time: StepTime | None = None
    device_time: dict[str, DeviceTime] = {}
    not_analysed: dict[str, str] = {}  # kind of finding: why it could not be looked for
    caveats: list[str] = []
