"""What the holder scans wrote to the log. A note that is damaged is left out."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from opscope.trace.model import Trace
from opscope.trace.sites import Frame, Site

Count = Annotated[int, Meta(ge=0, lt=2**62)]
_CLEAR_SCORE = 4
_STEM = re.compile(r"cycle \(.*\)|.*?(?:\[\*\]| -> lru_cache|(?= -> grad_fn)|$)", re.DOTALL)


class Store(Struct):
    """A statement that may feed the holder."""

    file: str
    line: Count
    how: str
    score: int
    last_line: Count = 0
    function: str = ""
    loop: tuple[int, int] | None = None

    @property
    def frame(self) -> Frame:
        return Frame(self.file, self.line)


class Sample(Struct):
    """Some of a site's live blocks."""

    site: Any
    serials: list[Count]
    viewed: list[Count]  # the bytes of each that its holder can reach


class Graph(Struct):
    nodes: Count
    spent: Count
    saving: Count
    oldest: int
    site: Any = None


class Holder(Struct):
    path: str
    function: str = ""
    via: str = "reference"
    in_graph: bool = False
    in_array: bool = False
    transient: bool = False
    read: bool = False
    exported: bool = False
    bounded: bool = False
    piles: list[Sample] = []
    stores: list[Store] = []
    graph: Graph | None = None
    time_ns: int = 0

    @property
    def is_fed_by_user(self) -> bool:
        """As opposed to a library's own container, on which the user only calls something."""
        return any(store.score >= _CLEAR_SCORE for store in self.stores)

    @property
    def stem(self) -> str:
        """The path as far as the thing that grows."""
        return match[0] if (match := _STEM.match(self.path)) else self.path


class Scans:
    """Those of one process, oldest first."""

    def __init__(self, trace: Trace, process: int) -> None:
        self.samples: dict[int, list[tuple[Holder, Sample]]] = defaultdict(list)  # by site
        self.graphs: dict[str, list[tuple[Holder, Graph]]] = defaultdict(list)  # by path
        for note in trace.notes:
            if note.kind != "holder" or note.process != process:
                continue
            try:
                holder = msgspec.convert({**note.data, "time_ns": note.time_ns}, Holder)
            except msgspec.ValidationError:
                continue
            if holder.graph:
                self.graphs[holder.path].append((holder, holder.graph))
            for sample in holder.piles:
                whole = isinstance(sample.site, Site) and len(sample.serials) == len(sample.viewed)
                if whole and sample.serials and (site := trace.sites.find(sample.site)) > 0:
                    self.samples[site].append((holder, sample))
