"""Whether the program has a use for what piled up."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from opscope.analysis.leaks.piles import SLICE, Pile
from opscope.analysis.opaque import opaque_ops
from opscope.trace.model import NEVER, Trace
from opscope.trace.table import Column

_SAMPLE = 8192  # blocks of a large pile that stand for it
_FEWEST_READ = 3  # additions: a look at the first and the last is no use of the pile


def sample(pile: Pile) -> Column:
    """Sorted positions in the pile. At random, since a stride could miss one place in each step."""
    if len(pile.rows) <= _SAMPLE:
        return np.arange(len(pile.rows))
    return np.sort(np.random.default_rng(0).choice(len(pile.rows), _SAMPLE, replace=False))


def _older_half(pile: Pile) -> Column:
    chosen = sample(pile)
    return chosen[2 * pile.rounds[chosen] <= pile.rounds[-1]]


class Uses:
    """The accesses to some blocks, found in one pass over all."""

    def __init__(self, trace: Trace, rows: list[Column]) -> None:
        self._trace = trace
        accesses, found = trace.accesses, [np.zeros(0, np.int32)]
        if rows and len(accesses):
            wanted = np.zeros(len(trace.blocks) + 1, bool)  # a spare last row, for block -1
            wanted[np.concatenate(rows)] = True
            for start in range(0, len(accesses), SLICE):
                hits = np.flatnonzero(wanted[accesses.block[start : start + SLICE]])
                found.append((hits + start).astype(np.int32))
        self._rows = np.concatenate(found)
        self._rows = self._rows[np.argsort(accesses.block[self._rows], kind="stable")]
        self._blocks = accesses.block[self._rows]
        self.backward = np.array([bool(site.node) for site in trace.sites])
        self.layout_bytes = np.array(
            [min(math.prod(one.shape) * one.itemsize, NEVER) for one in trace.layouts], float
        )

    def of(self, rows: Column) -> tuple[Column, Column]:
        """Rows of the accesses table, and for each the position of its block in `rows`."""
        starts, ends = (np.searchsorted(self._blocks, rows, side) for side in ("left", "right"))
        positions = np.repeat(np.arange(len(rows)), ends - starts)
        offsets = np.repeat(starts - np.cumsum(ends - starts) + (ends - starts), ends - starts)
        return self._rows[np.arange(len(positions)) + offsets], positions

    def needed(self, pile: Pile, least_bytes: float = 0) -> bool:
        """Whether old blocks are used long after they were made, and not only the latest few."""
        read, _ = self._late_uses(pile, least_bytes)
        return len(np.unique(pile.rounds[read])) >= min(2, (int(pile.rounds[-1]) + 2) // 2)

    def _late_uses(self, pile: Pile, least_bytes: float = 0) -> tuple[Column, Column]:
        """For each late use of the pile's older half: its position, and if it is in backward."""
        trace, total, older = self._trace, int(pile.rounds[-1]) + 1, _older_half(pile)
        rows, rounds = pile.rows[older], pile.rounds[older]
        later = np.minimum(rounds + np.maximum((total - rounds) // 2, 2), total - 1)
        late_ns = trace.blocks.alloc_ns[pile.rows[np.searchsorted(pile.rounds, later)]]
        accesses, positions = self.of(rows)
        ops = trace.accesses.op[accesses]
        late = trace.ops.begin_ns[ops] > late_ns[positions]
        # Backward through an old step a second time is the leak at work, and not a use.
        backward = self.backward[trace.ops.site[ops]]
        traversed = np.zeros(len(rows), bool)
        traversed[positions[backward & ~late]] = True
        late &= ~(backward & traversed[positions])
        late &= self.layout_bytes[trace.accesses.layout[accesses]] >= least_bytes
        return older[positions[late]], backward[late]

    def reach_afterwards(self, pile: Pile) -> float:
        """How far back a line reads, as a share of the pile, that first does so once it is full."""
        ops, chosen = self._trace.ops, sample(pile)
        accesses, positions = self.of(pile.rows[chosen])
        op = self._trace.accesses.op[accesses]
        site, while_growing = ops.site[op], ops.begin_ns[op] <= pile.peak_ns
        afterwards = ~np.isin(site, site[while_growing]) & ~self.backward[site]
        rounds = np.unique(pile.rounds[chosen[positions[afterwards]]])
        return 1 - rounds[0] / (pile.rounds[-1] + 1) if len(rounds) >= _FEWEST_READ else 0

    def unread_part(self, pile: Pile) -> Pile | None:
        """Where each addition has several blocks: those at the places in it that are never read."""
        read, in_backward = self._late_uses(pile)
        if not len(read) or in_backward.any():
            return None
        places = np.arange(len(pile.rows)) - np.searchsorted(pile.rounds, pile.rounds)
        unread = np.isin(places, np.setdiff1d(places[_older_half(pile)], places[read]))
        size = int(self._trace.blocks.size[pile.rows[unread]].sum())
        if not size:
            return None
        rows, rounds, rate = pile.rows[unread], pile.rounds[unread], pile.rate * size / pile.bytes
        return replace(pile, rows=rows, rounds=rounds, rate=rate, bytes=size)

    @cached_property
    def _opaque(self) -> Column:
        opaque = np.zeros(len(self._trace.ops) + 1, bool)  # a spare last row, for operator -1
        opaque[opaque_ops(self._trace)] = True
        return opaque

    def are_wrapped(self, pile: Pile) -> bool:
        """Whether its blocks seem to be the parts of sparse or wrapper tensors."""
        rows = pile.rows[sample(pile)]
        ops = np.append(self._trace.blocks.op[rows], self._trace.accesses.op[self.of(rows)[0]])
        return bool(self._opaque[ops].any())

    def used_elsewhere(self, rows: Column, site: int) -> bool:
        accesses, _ = self.of(rows)
        return bool((self._trace.ops.site[self._trace.accesses.op[accesses]] != site).any())
