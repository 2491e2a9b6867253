"""What the scans of one process saw, and the statement that makes a holder's reference."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from opscope.log.notes.holders import Graph, Holder, Sample, Store
from opscope.trace.model import Trace
from opscope.trace.notes import notes_of
from opscope.trace.sites import Frame, Site
from opscope.trace.table import Column

_CONTAINER = re.compile(r"cycle \(.*\)|.*?(?:\[\*\]| -> lru_cache|(?= -> grad_fn)|$)", re.DOTALL)


class Scanned(NamedTuple):
    """Some blocks of one site, and the holder that a scan found for them."""

    holder: Holder
    sample: Sample
    time_ns: int


class GraphGrowth(NamedTuple):
    """An autograd graph that was larger at a later scan, whether or not it holds any tensor."""

    holder: Holder
    first: Graph
    last: Graph
    began_ns: int
    seen_ns: int
    steps: int

    @property
    def nodes_per_step(self) -> int:
        return round((self.last.nodes - self.first.nodes) / self.steps)


class Scans:
    def __init__(self, trace: Trace, process: int) -> None:
        self._notes = notes_of(trace, Holder, process)
        self.by_site: dict[int, list[Scanned]] = defaultdict(list)  # oldest first
        for note in self._notes:
            for sample in note.data.piles:
                known = isinstance(sample.site, Site) and sample.serials
                if known and (site := trace.sites.find(sample.site)) > 0:
                    self.by_site[site].append(Scanned(note.data, sample, note.time_ns))

    def growing_graphs(self, step_ends: Column, min_steps: int) -> Iterator[GraphGrowth]:
        """A graph is the same one in two scans if it has the same holder and oldest node."""
        firsts: dict[tuple[str, int], tuple[Holder, Graph, int]] = {}
        found: dict[str, GraphGrowth] = {}
        for note in self._notes:
            if not (graph := note.data.graph):
                continue
            key = note.data.path, graph.oldest
            # The first scan knows more of the source than one at the end does.
            holder, first, began_ns = firsts.setdefault(key, (note.data, graph, note.time_ns))
            before, after = np.searchsorted(step_ends, [began_ns, note.time_ns]).tolist()
            steps = after - before
            if min_steps - 1 <= steps <= graph.nodes - first.nodes + 1:
                found[holder.path] = GraphGrowth(
                    holder, first, graph, began_ns, note.time_ns, steps
                )
        yield from found.values()


def container(holder: Holder) -> str:
    """The path as far as the thing that grows."""
    return match[0] if (match := _CONTAINER.match(holder.path)) else holder.path


def is_fed_by_user(holder: Holder) -> bool:
    """As opposed to a library's own container, on which the user only calls something."""
    return any(store.how in ("grow", "accumulate", "gather") for store in holder.stores)


def store_frame(store: Store | None) -> Frame | None:
    return Frame(store.file, store.line) if store else None


def best_store(holders: Iterable[Holder], frames: Iterable[Frame]) -> Store | None:
    """Of the statements that name these holders, the one nearest to the allocating frames."""
    frames = set(frames)

    def rank(store: Store) -> tuple[int, int]:
        near = [frame for frame in frames if frame.file == store.file]
        runs = any(store.line <= frame.line <= store.last_line for frame in near)
        loops = store.loop and any(store.loop[0] <= f.line <= store.loop[1] for f in near)
        beside = any(frame.function == (store.function or "<module>") for frame in near)
        distance = min((abs(store.line - frame.line) for frame in near), default=0)
        return store.score + 2 * runs + 2 * bool(loops) + beside, -distance

    stores = [store for holder in holders for store in holder.stores]
    return max((s for s in stores if s.score and s.how != "retain_graph"), key=rank, default=None)
