"""Whether the program has a use for what piled up."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from opscope.analysis.leaks.piles import SLICE, Pile
from opscope.analysis.opaque import opaque_ops
from opscope.trace.model import NEVER, Trace
from opscope.trace.table import Column

_SAMPLE = 4096  # blocks of a large pile that stand for it


def sample(pile: Pile) -> slice:
    """Of its older half, evenly."""
    older = int(np.searchsorted(pile.rounds, (pile.rounds[-1] + 1) / 2))
    return slice(0, older, older // _SAMPLE + 1)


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
        trace, part = self._trace, sample(pile)
        rows, rounds, total = pile.rows[part], pile.rounds[part], int(pile.rounds[-1]) + 1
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
        return len(np.unique(rounds[positions[late]])) >= min(2, (total + 1) // 2)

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


def allocations_between(trace: Trace, process: int, begin_ns: int, end_ns: int) -> Column:
    """How many each site made."""
    blocks, counts = trace.blocks, np.zeros(len(trace.sites), np.int64)
    for start in range(0, len(blocks), SLICE):
        part = slice(start, start + SLICE)
        alloc = blocks.alloc_ns[part]
        inside = (begin_ns < alloc) & (alloc <= end_ns) & (blocks.process[part] == process)
        counts += np.bincount(blocks.site[part][inside], minlength=len(counts))
    return counts


def has_levelled_off(trace: Trace, process: int, pile: Pile) -> bool:
    """Whether the loop that fed the pile went on without making it larger."""
    visible_ns = max(pile.began_ns, trace.processes[process].detail_from_ns)
    if visible_ns >= pile.peak_ns:
        return True
    during = allocations_between(trace, process, visible_ns, pile.peak_ns)
    after = allocations_between(trace, process, pile.peak_ns, pile.released_ns)
    visible = (pile.peak_ns - visible_ns) / (pile.peak_ns - pile.began_ns)
    loop = 2 * during >= max((pile.additions - 1) * visible, 1)
    if not loop.any():
        return False
    went_on = float(np.median(after[loop] / during[loop])) * visible
    return went_on > max(0.25, 2.5 / (pile.additions - 1))
