"""What the program did with the blocks that grew: its operators, its saves and escaped pointers."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opscope.analysis.detail import in_detail
from opscope.analysis.leaks.growth import Growth
from opscope.analysis.unobserved import Escape, escapes, opaque_ops, saves
from opscope.common.paths import Owner, owner
from opscope.log.notes.holders import Sample
from opscope.trace.lookup import accesses_of, backward_sites, block_mask
from opscope.trace.model import Trace
from opscope.trace.sites import Frame
from opscope.trace.table import Column

_SAMPLE = 8192  # blocks of a large growth that stand for it
_FEWEST_READ = 3  # additions: a look at the first and the last is no use of them all


class Reader(NamedTuple):
    frame: Frame | None
    when: str  # "always", "at times" as at the end of each epoch, "afterwards" or "unknown"


class PinnedView(NamedTuple):
    wasted: int
    viewed: int  # bytes of one storage
    storage: int
    made: Frame | None  # the line whose operator made the view


def _sample(growth: Growth) -> Column:
    """Sorted positions: the oldest, whose escapes are all on record, and others at random.

    A stride could miss one place in each step.
    """
    count = len(growth.rows)
    if count <= _SAMPLE:
        return np.arange(count)
    chosen = np.random.default_rng(0).choice(count, _SAMPLE, replace=False)
    return np.union1d(chosen, [*range(16), count - 1])


def _older_half(growth: Growth) -> Column:
    chosen = _sample(growth)
    return chosen[2 * growth.rounds[chosen] <= growth.rounds[-1]]


class Uses:
    """The uses of the growing blocks of one process, found in one pass over its accesses."""

    def __init__(self, trace: Trace, process: int, growths: list[Growth]) -> None:
        self._trace, self._process = trace, process
        samples = [growth.rows[_sample(growth)] for growth in growths]
        rows = np.unique(np.concatenate([np.zeros(0, np.int32), *samples]))
        accesses, wanted = accesses_of(trace, rows), block_mask(trace, rows)
        layout_bytes = [layout.nbytes for layout in trace.layouts]
        self._escapes = [e for e in escapes(trace) if wanted[e.block]] if growths else []
        others = [(e.block, e.time_ns, e.site) for e in self._escapes]
        others += [(rows[at], time_ns, site) for at, time_ns, site in saves(trace, process, rows)]
        blocks, times, sites = np.array(others, np.int64).reshape(-1, 3).T
        blocks = np.append(accesses.block, blocks)
        order = np.argsort(blocks, kind="stable")
        self._blocks = blocks[order]
        self._times = np.append(trace.ops.begin_ns[accesses.op], times)[order]
        self._sites = np.append(trace.ops.site[accesses.op], sites)[order]
        self._ops = np.append(accesses.op, np.full(len(others), -1))[order]
        # An escape does not show how much of its block the tensor views.
        touched = np.array(layout_bytes, float)[accesses.layout]
        self._bytes = np.append(touched, np.zeros(len(others)))[order]
        self._backward = backward_sites(trace)

    def _of(self, rows: Column) -> tuple[Column, Column]:
        """The uses of these blocks, and for each the position of its block in `rows`."""
        starts, ends = (np.searchsorted(self._blocks, rows, side) for side in ("left", "right"))
        positions = np.repeat(np.arange(len(rows)), ends - starts)
        offsets = np.repeat(starts - np.cumsum(ends - starts) + (ends - starts), ends - starts)
        return np.arange(len(positions)) + offsets, positions

    def _late(self, growth: Growth, least_bytes: float = 0) -> tuple[Column, Column]:
        """The uses of its older half long after they were made, with their blocks' positions."""
        total, older = int(growth.rounds[-1]) + 1, _older_half(growth)
        rows, rounds = growth.rows[older], growth.rounds[older]
        later = np.minimum(rounds + np.maximum((total - rounds) // 2, 2), total - 1)
        late_ns = self._trace.blocks.alloc_ns[growth.rows[np.searchsorted(growth.rounds, later)]]
        uses, positions = self._of(rows)
        late = self._times[uses] > late_ns[positions]
        # Backward through an old step a second time is the leak at work, and not a use.
        backward = self._backward[self._sites[uses]]
        traversed = np.zeros(len(rows), bool)
        traversed[positions[backward & ~late]] = True
        late &= ~(backward & traversed[positions]) & (self._bytes[uses] >= least_bytes)
        return uses[late], older[positions[late]]

    def of_old_blocks(self, growth: Growth, least_bytes: float = 0) -> Column:
        """The late uses, if there are some of more than one addition."""
        uses, positions = self._late(growth, least_bytes)
        enough = min(2, (int(growth.rounds[-1]) + 2) // 2)
        return uses if len(np.unique(growth.rounds[positions])) >= enough else uses[:0]

    def afterwards(self, growth: Growth, reach: float) -> Column:
        """Those by lines that first read it once it is full, if they go this far back in it."""
        chosen = _sample(growth)
        uses, positions = self._of(growth.rows[chosen])
        sites, while_growing = self._sites[uses], self._times[uses] <= growth.peak_ns
        later = ~np.isin(sites, sites[while_growing]) & ~self._backward[sites]
        rounds = np.unique(growth.rounds[chosen[positions[later]]])
        far = len(rounds) >= _FEWEST_READ and 1 - rounds[0] / (growth.rounds[-1] + 1) >= reach
        return uses[later] if far else uses[:0]

    def elsewhere(self, growth: Growth) -> Column:
        uses, _ = self._of(growth.rows[_sample(growth)])
        return uses[self._sites[uses] != growth.site]

    def reader(self, growth: Growth, uses: Column) -> Reader:
        """The line with most of these uses, and how often it reads as the blocks grow."""
        site = int(np.bincount(self._sites[uses]).argmax())
        every, _ = self._of(growth.rows[_sample(growth)])
        times = self._times[every[self._sites[every] == site]]
        firsts = np.flatnonzero(np.diff(growth.rounds, prepend=-1))
        additions = self._trace.blocks.alloc_ns[growth.rows[firsts]]
        followed = np.zeros(len(additions) + 1, bool)
        followed[np.searchsorted(additions, times)] = True
        # Reading may begin late, and a folded trace keeps only some uses.
        followed = followed[1:-1][in_detail(self._trace, self._process, additions[:-1])]
        since_first = followed[followed.argmax() :] if followed.any() else None
        when = "afterwards"
        if since_first is not None:
            when = "always" if since_first.mean() > 0.5 and since_first.sum() > 1 else "at times"
        return Reader(self._trace.sites[site].location, when)

    def escapes(self, growth: Growth) -> list[Escape]:
        return [escape for escape in self._escapes if escape.allocation_site == growth.site]

    def pointer_taken(self, growth: Growth) -> Frame | None:
        """Where a pointer left for good. A library takes one only to launch a kernel."""
        for escape in self.escapes(growth):
            site = self._trace.sites[escape.site]
            by_user = site.location and owner(site.location.file) == Owner.USER
            is_bare = "dlpack" not in escape.through
            if escape.through != "numpy" and not (is_bare and site.library_location) and by_user:
                return site.location
        return None

    def unread_part(self, growth: Growth) -> Growth | None:
        """Where each addition has several blocks: those at the places in it that are never read."""
        uses, read = self._late(growth)
        if not len(read) or self._backward[self._sites[uses]].any():
            return None
        places = np.arange(len(growth.rows)) - np.searchsorted(growth.rounds, growth.rounds)
        unread = np.isin(places, np.setdiff1d(places[_older_half(growth)], places[read]))
        size = int(self._trace.blocks.size[growth.rows[unread]].sum())
        if not size:
            return None
        rows, rounds = growth.rows[unread], growth.rounds[unread]
        rate = growth.rate * size / growth.bytes
        return replace(growth, rows=rows, rounds=rounds, rate=rate, bytes=size)

    @cached_property
    def _opaque(self) -> Column:
        opaque = np.zeros(len(self._trace.ops) + 1, bool)  # a spare last row, for operator -1
        opaque[opaque_ops(self._trace)] = True
        return opaque

    def are_wrapped(self, growth: Growth) -> bool:
        """Whether its blocks seem to be the parts of sparse or wrapper tensors."""
        rows = growth.rows[_sample(growth)]
        ops = np.append(self._trace.blocks.op[rows], self._ops[self._of(rows)[0]])
        return bool(self._opaque[ops].any())

    def are_copied_on(self, growth: Growth) -> bool:
        """Whether the blocks are read as their successors are made. A longer batch is not."""
        blocks = self._trace.blocks
        rows = growth.rows[_sample(growth)]
        made = blocks.alloc_ns[growth.rows]
        successors = growth.rows[np.searchsorted(made, blocks.free_ns[rows]) - 1]
        uses, positions = self._of(rows)
        replaced = blocks.op[successors] > blocks.op[rows]
        copied = replaced[positions] & (self._ops[uses] >= blocks.op[successors][positions])
        return 2 * len(np.unique(positions[copied])) >= len(rows) or self.are_wrapped(growth)

    def pinned_view(self, growth: Growth, seen: Sample, ratio: float) -> PinnedView | None:
        blocks = self._trace.blocks
        viewed = dict(zip(seen.serials, seen.viewed, strict=True))
        rows = growth.rows[np.isin(blocks.serial[growth.rows], seen.serials)]
        if not len(rows):
            return None
        sizes = blocks.size[rows]
        parts = np.array([viewed[serial] for serial in blocks.serial[rows].tolist()], float)
        if (parts * ratio > sizes).any():
            return None
        # A use of more than the views shows a holder that the scan did not see.
        if len(growth.rows) > 1 and len(self.of_old_blocks(growth, 2 * parts.max() + 1)):
            return None
        own, _ = self._of(rows[:1])
        sites, touched = self._sites[own], self._bytes[own]
        if (self._backward[sites] & (touched > 2 * parts[0])).any():
            return None  # the graph needs all of it anyway
        small = sites[touched == parts[0]]
        made = self._trace.sites[small[0]].location if len(small) else None
        wasted = round(growth.bytes * (1 - parts.sum() / max(sizes.sum(), 1)))
        return PinnedView(wasted, int(parts[0]), int(sizes[0]), made)
