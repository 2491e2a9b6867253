"""What a comparison gives. Field names are the keys of `diff --json`: add, never rename.

`a` is the base, `b` is what is compared with it, and a `change` is `b - a`.
"""

from __future__ import annotations

from msgspec import UNSET, Struct, UnsetType

from opscope.analysis.divergence.results import Divergence, ValueComparison
from opscope.analysis.results import Place


class Side(Struct, kw_only=True):
    path: str
    format: str
    complete: bool
    begin_ns: int
    step: int | None = None  # None: the whole run
    rank: int | None = None  # of the process whose operators are aligned
    steps: int = 0  # how many the run has
    ops: int = 0
    allocations: int = 0


class Change(Struct):
    name: str
    a: int
    b: int
    change: int


class LineChange(Struct):
    """One line of the program, which an edit may have moved. No place: not on that side."""

    a_location: Place | None
    b_location: Place | None
    a: int
    b: int
    change: int


class MemoryChange(Struct, kw_only=True):
    """Allocated bytes at one moment of each side. Each `by_*` divides them.

    Rows that changed as the total did come first, and among them the largest.
    """

    a: int
    b: int
    change: int
    by_line: list[LineChange] = []
    by_module: list[Change] = []
    by_category: list[Change] = []


class DeviceChange(Struct, kw_only=True):
    peak: MemoryChange
    end: MemoryChange


class OpChange(Struct, kw_only=True):
    name: str
    a_calls: int
    b_calls: int
    a_allocated_bytes: int
    b_allocated_bytes: int
    a_time_ns: int
    b_time_ns: int


class Entry(Struct, kw_only=True):
    """One item of a sequence."""

    index: int
    name: str
    location: Place | None
    step: int | None
    allocated_bytes: int  # by this item
    level_bytes: int  # in use after it, less what was in use when the run or the step began


class Pair(Struct):
    """Two items that the alignment puts side by side, or one that the other side lacks."""

    a: Entry | None
    b: Entry | None


class Difference(Struct, kw_only=True):
    """All the items of one name and line that are on one side only, or allocate differently."""

    name: str
    only_in: str | None  # "a", "b", or None for items on both sides
    count: int
    a_allocated_bytes: int
    b_allocated_bytes: int
    first: Pair


class Alignment(Struct, kw_only=True):
    of: str  # "operators", or else "kernels" or "allocations"
    matched: int
    only_a: int
    only_b: int
    first_difference: Pair | None = None  # where the sequences part
    first_memory_difference: Pair | None = None  # where their memory does
    differences: list[Difference] = []  # the largest, at most MAX_DIFFERENCES


MAX_DIFFERENCES = 200


class Diff(Struct, kw_only=True):
    schema: int = 1
    # None: the values agree. Both are left out unless both runs recorded values.
    divergence: Divergence | UnsetType | None = UNSET
    values: ValueComparison | UnsetType = UNSET
    a: Side
    b: Side
    rank: int | None = None  # the one rank that all figures are of; None: every process counts
    devices: dict[str, DeviceChange] = {}
    operators: list[OpChange] = []  # most changed first
    alignment: Alignment | None = None  # None: the two have no kind of sequence in common
    caveats: list[str] = []
