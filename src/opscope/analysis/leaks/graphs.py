"""Autograd graphs that grow from step to step, whether or not they hold any tensor."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opscope.analysis.leaks.notes import Graph, Holder
from opscope.analysis.leaks.subject import Subject
from opscope.trace.sites import Site


class Growth(NamedTuple):
    first: Graph
    last: Graph
    began_ns: int
    seen_ns: int
    steps: int

    @property
    def nodes_per_step(self) -> int:
        return round((self.last.nodes - self.first.nodes) / self.steps)


def growing(subject: Subject) -> Iterator[tuple[Holder, Growth]]:
    """A graph is the same one in two scans if it has the same holder and the same oldest node."""
    for sightings in subject.scans.graphs.values():
        firsts: dict[int, tuple[Holder, Graph]] = {}
        found = None
        for holder, graph in sightings:
            earlier, first = firsts.setdefault(graph.oldest, (holder, graph))
            times = earlier.time_ns, holder.time_ns
            steps = int(np.diff(np.searchsorted(subject.step_ends, times))[0])
            if subject.min_steps - 1 <= steps <= graph.nodes - first.nodes + 1:
                # The scans in the loop know more of the source than one at the end does.
                found = earlier, Growth(first, graph, *times, steps)
        if found:
            yield found


def is_useless(subject: Subject, holder: Holder | None, growth: Growth) -> bool:
    """A graph that keeps its saved tensors is judged by what becomes of those."""
    first, last = growth.first, growth.last
    if not holder or holder.bounded:
        return False
    if first.spent:  # backward has been through it, and cannot go again
        return last.spent - first.spent >= growth.steps / 2 and growth.nodes_per_step > 0
    if last.saving or last.spent or subject.steps_are_guessed:
        return False
    stack = last.site.stack if isinstance(last.site, Site) else ()
    return not (stack and any(site.forward == stack for site in subject.trace.sites))
