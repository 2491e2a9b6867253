"""What a scan of the program's objects found: one note for each reference path."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from opscope.log.notes import SiteRef, require_counts


@dataclass
class Store:
    """A statement that may make the reference."""

    file: str
    line: int
    how: str  # "grow", "accumulate", "assign", "gather", "call", "cache", "create_graph" and so on
    score: int  # how well its names match the path; 0 for one that only creates the holder
    last_line: int = 0
    function: str = ""
    loop: tuple[int, int] | None = None  # the first and last line of the loop around it

    def __post_init__(self) -> None:
        require_counts(self.line, self.last_line)


@dataclass
class Read:
    """A line that may read the container, whether or not it has run."""

    file: str
    line: int
    by_key: bool = False  # it looks up one item


@dataclass
class Sample:
    """Some of one site's live blocks."""

    site: SiteRef
    serials: list[int]
    viewed: list[int]  # the bytes of each that its holder can reach

    def __post_init__(self) -> None:
        require_counts(*self.serials, *self.viewed)
        if len(self.serials) != len(self.viewed):
            raise ValueError("each block needs its viewed bytes")


@dataclass
class Graph:
    nodes: int
    spent: int  # nodes whose saved tensors backward has released
    saving: int  # those that still have some, other than scalars
    oldest: int  # autograd's sequence number
    site: SiteRef = None  # of the newest node

    def __post_init__(self) -> None:
        require_counts(self.nodes, self.spent, self.saving)


@dataclass
class Holder:
    KIND: ClassVar[str] = "holder"

    path: str  # as it is shown
    function: str = ""  # whose local variable begins the path; empty for a global
    # Or "hook", "cache", "traceback", "task", "thread", "cycle", "pack_hook" (a cycle that one
    # made), or "uncoalesced" (a sparse tensor with repeated indices).
    via: str = "reference"
    in_graph: bool = False  # the path goes through the autograd graph
    in_array: bool = False  # a NumPy array has the memory
    transient: bool = False  # it is a variable that each iteration or call assigns afresh
    read: bool = False  # the source iterates, indexes or passes on the container
    exported: bool = False  # the source saves or samples it, or reads it once it is long enough
    bounded: bool = False  # it has a maximum length, or the source evicts from it at a limit
    library_classes: list[str] = field(default_factory=list)  # of the object with the container
    stores: list[Store] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    piles: list[Sample] = field(default_factory=list)  # of the blocks that it holds
    graph: Graph | None = None
