"""What a page holds of one trace. web/src/data.ts has the same types, with names in camel case.

Times are nanoseconds since the trace began, which fit a double. A column named for a table, such
as `site`, holds its rows, and a column of names holds rows of `Overview.strings`.
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from opscope.analysis.results import Place, StepTime
from opscope.trace.table import Column

_MOST_ROWS = 5000


class Data(Struct, rename="camel"):
    pass


class Rows(Data):
    rows: Sequence[object]
    left_out: int


def first_rows(rows: Sequence[object]) -> Rows:
    """As much of a table as a page holds."""
    return Rows(rows[:_MOST_ROWS], max(len(rows) - _MOST_ROWS, 0))


class MomentColumns(Data):
    time: Column
    order: Column  # a gap means that moments were left out there
    allocated: Column
    reserved: Column | None


class BlockColumns(Data):
    """In order of `first`, and live for `length` moments. A row with `summed` stands for many."""

    first: Column
    length: Column
    size: Column
    summed: Column
    origin: Column
    alloc_lag: Column  # from the moment to the event
    free_lag: Column
    earlier: Column
    freed: Column
    free_site: Column
    process: Column
    address: Column
    address_top: Column  # apart, since a double holds only 53 bits


class OriginColumns(Data):
    site: Column
    op: Column
    category: Column
    module: Column


class TensorColumns(Data):
    """For each block. Its `uses_shown` rows of `uses` follow those of the block before."""

    layout: Column
    uses: Column
    uses_shown: Column


class UseColumns(Data):
    op: Column
    role: Column


class OpColumns(Data):
    time: Column
    name: Column
    site: Column


class SegmentColumns(Data):
    """In order of process and address."""

    first: Column
    last: Column
    size: Column
    address: Column
    process: Column
    expandable: Column
    left_out: int


class Grouping(Data):
    """In order of stacking: band 0, for which the grouping has no answer, then one for each of
    `labels`, steadiest first, and last all the smaller ones together."""

    name: str
    labels: list[str | Place]
    band: Column  # of each origin


class FailedRequest(Data):
    moment: int
    size: int


class Memory(Data):
    moments: MomentColumns
    peak: int  # a moment
    blocks: BlockColumns
    origins: OriginColumns
    tensors: TensorColumns
    uses: UseColumns
    ops: OpColumns
    groupings: list[Grouping]
    segments: SegmentColumns | None
    ooms: list[FailedRequest]
    highlights: list[list[int]]  # the blocks of each finding
    some_highlights: list[bool]  # for each finding: whether it has more blocks than those
    all_blocks: int
    every_block: bool


class Amount(Data):
    label: str | Place
    bytes: int
    shapes: str = ""


class Peak(Data):
    allocated: int
    reserved: int | None
    driver: int | None
    capacity: int | None
    final: int
    approximate: bool
    lower_bound: bool
    time: int | None
    step: int | None
    op: str | None
    divisions: dict[str, list[Amount]]  # by "line", "module" and so on; each adds up to the peak


class StepMemoryColumns(Data):
    step: Column
    allocated: Column
    peak: Column


class Activity(Data):
    begin: int
    end: int
    busy: dict[str, Column]  # by kind of task: the percentage of each equal span that it ran for


class KernelTime(Data):
    span: int
    compute: int
    communication: int
    exposed: int
    copy: int
    idle: int
    kernels: Rows
    operators: Rows
    streams: Rows
    activity: Activity | None


class WhatIfCurve(Data):
    change: str
    peak: int
    how: str
    cost: str
    fits: bool  # it is the cheapest that does
    begin: int
    end: int
    levels: Column  # the highest in equal shares of the time between those two


class DeviceOverview(Data):
    name: str
    peak: Peak | None
    memory: Memory | None
    step_memory: StepMemoryColumns | None  # the whole run, where `memory` has only a part
    time: KernelTime | None
    what_if: list[WhatIfCurve]


class HostOverview(Data):
    time: Column
    resident: Column
    kinds: dict[str, Column]  # those that change most
    at_peak: list[Amount]
    limit: int | None


class StepColumns(Data):
    begin: Column
    end: Column
    number: Column
    left_out: int


class MarkColumns(Data):
    time: Column
    name: Column
    left_out: int


class SiteColumns(Data):
    """`stack` and `forward` are rows of `calls`, and `location` is a row of `frames`; 0 is none."""

    stack: Column
    forward: Column
    location: Column
    module: Column
    scope: Column
    node: Column


class CallColumns(Data):
    parent: Column
    frame: Column


class StackFrame(Data):
    file: str
    line: int
    name: str
    owner: int  # an Owner


class Catalogue(Data):
    sites: SiteColumns
    calls: CallColumns
    frames: list[StackFrame]
    layouts: list[str]  # as in "float32 [256, 4000]"
    strings: list[str]


class Overview(Data):
    timed: bool
    has_uses: bool
    devices: list[DeviceOverview]
    host: HostOverview | None
    step_time: StepTime | None
    steps: StepColumns
    marks: MarkColumns
    operators: Rows
    summarised: list[tuple[int, int]]  # the spans of time whose short-lived blocks are not known
    death: str | None  # how its main process failed, as in "was killed by SIGKILL"
    finding_times: list[int | None]  # for the findings that happened at one moment
    catalogue: Catalogue
