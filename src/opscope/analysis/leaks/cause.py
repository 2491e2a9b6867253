"""One cause of growth: its piles, what holds them, and the statement that feeds the holder."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from opscope.analysis.leaks import graphs, views
from opscope.analysis.leaks.notes import Holder, Store
from opscope.analysis.leaks.piles import Pile
from opscope.trace.model import Trace
from opscope.trace.sites import Frame, Site
from opscope.trace.table import Column


@dataclass(eq=False)
class Cause:
    process: int
    kind: str = "leak"
    piles: list[Pile] = field(default_factory=list)  # the largest first, once it is settled
    holders: list[tuple[int, Holder]] = field(default_factory=list)  # each with its bytes
    growth: graphs.Growth | None = None
    pin: views.Pin | None = None
    store: Store | None = None

    def absorb(self, other: Cause) -> None:
        self.piles += other.piles
        self.holders += other.holders
        self.growth = self.growth or other.growth
        self.pin = views.together(self.pin, other.pin)

    @property
    def holder(self) -> Holder | None:
        return max(self.holders, key=lambda pair: pair[0], default=(0, None))[1]

    @property
    def in_graph(self) -> bool:
        return any(holder.in_graph for _, holder in self.holders)

    @property
    def bytes(self) -> int:
        return self.pin.wasted if self.pin else sum(pile.bytes for pile in self._coexisting)

    @property
    def _coexisting(self) -> list[Pile]:
        """A function that is called from two lines makes two piles, one after the other."""
        if not self.piles:
            return []
        top = max(self.piles, key=lambda pile: pile.bytes)
        return [
            pile
            for pile in self.piles
            if pile.began_ns <= top.released_ns and top.began_ns <= pile.released_ns
        ]

    @property
    def rows(self) -> Column:
        return np.concatenate([np.zeros(0, np.int32), *(pile.rows for pile in self.piles)])

    @property
    def rate(self) -> int:
        """Bytes a step, or else an iteration of the outermost loop that all its sites are in."""
        piles = self._coexisting
        if piles and piles[0].across_steps:
            return round(sum(pile.rate for pile in piles if pile.across_steps))
        fewest = min((pile.additions for pile in piles), default=1)
        return round(sum(pile.rate * round(pile.additions / fewest) for pile in piles))


def best_store(trace: Trace, cause: Cause) -> Store | None:
    """Of the statements that name the holder, the one nearest to where the memory comes from."""
    sites = [trace.sites[pile.site] for pile in cause.piles[:8]]
    heads = [holder.graph.site for _, holder in cause.holders if holder.graph]
    frames: set[Frame] = set()
    for site in (*sites, *heads):
        frames.update(site.stack if isinstance(site, Site) else ())

    def rank(store: Store) -> tuple[int, int]:
        near = [frame for frame in frames if frame.file == store.file]
        runs = any(store.line <= frame.line <= store.last_line for frame in near)
        loops = store.loop and any(store.loop[0] <= f.line <= store.loop[1] for f in near)
        beside = any(frame.function == (store.function or "<module>") for frame in near)
        distance = min((abs(store.line - frame.line) for frame in near), default=0)
        return store.score + 2 * runs + 2 * bool(loops) + beside, -distance

    stores = [s for _, holder in cause.holders for s in holder.stores if s.how != "retain_graph"]
    return max(stores, key=rank, default=None)
