"""One process's memory on one device, as a function of the size.

Blocks that every run makes at the same point each get a formula, and are replayed in the largest
run's order. The others, as from a loop whose length is the size or a kernel that only some sizes
use, are summed: their highest total between each two of those events gets a formula instead.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from opscope.analysis.breakdown import Breakdown, breakdown
from opscope.analysis.fit.formulas import fit_formulas
from opscope.analysis.timeline import Timeline, counted_blocks, replay, replay_rows
from opscope.common.paths import Owner, owner
from opscope.trace.columns import groups
from opscope.trace.lookup import at_rows, is_one_of
from opscope.trace.model import BEFORE, NEVER, Accesses, Blocks, Trace
from opscope.trace.table import Column, Pool


@dataclass(eq=False)
class Run:
    """The blocks of a process in the steps that all runs have, and after its last step."""

    size: int
    trace: Trace
    blocks: Blocks  # in order of allocation
    step_ends: Column
    others: int  # the peak of the processes that work for this one, such as a DataLoader's

    @property
    def curve(self) -> Timeline:
        return replay_rows(self.blocks)


def shared_part(
    size: int, trace: Trace, device: str, processes: Sequence[int], steps: int | None, tail: bool
) -> Run:
    """`processes` are a rank's, its main one first. No number of `steps` keeps them all."""
    on_device = counted_blocks(trace, device)
    blocks = trace.blocks.take(on_device & (trace.blocks.process == processes[0]))
    others = trace.blocks.take(on_device & np.isin(trace.blocks.process, processes[1:]))
    ends = trace.steps.of(processes[0]).end_ns
    if steps:
        begin, end = ends[steps - 1], ends[-1] if tail else NEVER
        left_out = (begin < blocks.alloc_ns) & (blocks.alloc_ns <= end)
        # A block that the steps left out replace lives as long as its last replacement.
        last_free = np.zeros(len(trace.sites), np.int64)
        outlasting = left_out & (blocks.free_ns > end)
        np.maximum.at(last_free, blocks.site[outlasting], blocks.free_ns[outlasting])
        replaced = (begin < blocks.free_ns) & (blocks.free_ns <= end)
        free_ns = np.maximum(blocks.free_ns, replaced * last_free[blocks.site])
        if not tail:
            free_ns[replaced] = NEVER
        blocks, ends = replace(blocks, free_ns=free_ns).take(~left_out), ends[:steps]
    blocks = blocks.take(np.lexsort((blocks.size, blocks.alloc_ns)))
    last_ns = np.array([process.end_ns + 1 for process in trace.processes])[others.process]
    workers = replay(others.alloc_ns, np.minimum(others.free_ns, last_ns), others.size)
    return Run(size, trace, blocks, ends, workers.peak)


class Model:
    def __init__(self, runs: Sequence[Run]) -> None:
        """`runs` are in order of size."""
        self.run, sizes = runs[-1], np.array([run.size for run in runs])
        matched = _match(runs)
        self._rows = matched[-1]
        self.blocks = self.run.blocks.take(self._rows)
        times = [
            np.append(run.blocks.alloc_ns[rows], run.blocks.free_ns[rows])
            for run, rows in zip(runs, matched, strict=True)
        ]
        order = np.argsort(times[-1], kind="stable")
        order = order[times[-1][order] != NEVER]
        self.block_of_event = order % max(len(self._rows), 1)
        self.is_free = order >= len(self._rows)
        self._edges = np.concatenate([[BEFORE], times[-1][order], [NEVER]])
        matched_bytes, other_bytes = [], []
        for run, rows, own in zip(runs, matched, times, strict=True):
            edges = np.concatenate([[BEFORE], _made_sorted(own[order]), [NEVER]])
            matched_bytes.append(run.blocks.size[rows])
            other_bytes.append(_unmatched(run, rows)[1].highest(edges))
        self._sizes = fit_formulas(sizes, np.stack(matched_bytes, axis=1))
        self._rest = fit_formulas(sizes, np.stack(other_bytes, axis=1))
        self._workers = fit_formulas(sizes, np.array([[run.others for run in runs]]))

    def block_sizes(self, size: int, cautious: bool = False) -> Column:
        return self._sizes.at(size, cautious)

    def levels(self, size: int, cautious: bool = False) -> tuple[Column, Column]:
        """At the start and after each event: the matched blocks' bytes, and all other bytes."""
        changes = self.block_sizes(size, cautious)[self.block_of_event] * (1 - 2 * self.is_free)
        rest = self._rest.at(size, cautious) + self._workers.at(size, cautious)
        return np.append(0, np.cumsum(changes)), rest

    def peak(self, size: int, cautious: bool = False) -> int:
        return int(np.add(*self.levels(size, cautious)).max())

    def growth(self, size: int) -> int:
        """The bytes that each step adds, if the last two both added some."""
        ends = np.searchsorted(self._edges, self.run.step_ends[-3:], "right") - 1
        if len(self.run.step_ends) < 4:  # the first two fill the optimizer's state and caches
            return 0
        return max(int(np.diff(np.add(*self.levels(size))[ends]).min()), 0)

    def at_peak(self, size: int) -> Breakdown:
        moment = int(np.add(*self.levels(size)).argmax())
        begin, end = self._edges[moment : moment + 2]
        live = (self.blocks.alloc_ns <= begin) & (begin < self.blocks.free_ns)
        blocks = replace(self.blocks, size=self.block_sizes(size)).take(live)
        others, curve = _unmatched(self.run, self._rows)
        times = np.append(begin, curve.times[(begin < curve.times) & (curve.times < end)])
        fullest = times[curve.at(times).argmax()]
        others = others.take((others.alloc_ns <= fullest) & (fullest < others.free_ns))
        wanted = self._rest.at(size)[moment]
        scaled = (others.size * (wanted / max(others.size.sum(), 1))).astype(np.int64)
        blocks = Blocks.concatenate([blocks, replace(others, size=scaled).take(scaled > 0)])
        unexplained = self.peak(size) - int(blocks.size.sum())
        return breakdown(
            replace(self.run.trace, blocks=blocks, accesses=Accesses()),
            np.arange(len(blocks)),
            unexplained,
        )


def _unmatched(run: Run, matched: Column) -> tuple[Blocks, Timeline]:
    blocks = run.blocks.take(np.delete(np.arange(len(run.blocks)), matched))
    return blocks, replay_rows(blocks)


def _match(runs: Sequence[Run]) -> list[Column]:
    """For each run, the rows of the blocks from points that all runs pass equally often."""
    names = Pool()
    points = [_points(run, names) for run in runs]
    counted = [np.stack(np.unique(own, return_counts=True), axis=1) for own in points]
    distinct, runs_with = np.unique(np.concatenate(counted), axis=0, return_counts=True)
    common = distinct[runs_with == len(runs), 0]
    # Inductor computes the gradients in another order at each size, so they are paired by size.
    orders = [
        np.lexsort((run.blocks.size * _are_gradients(run), own))
        for run, own in zip(runs, points, strict=True)
    ]
    return [order[np.isin(own[order], common)] for own, order in zip(points, orders, strict=True)]


def _points(run: Run, names: Pool) -> Column:
    """A number for each block's step, stack, operator and kind, and whether it is scratch."""
    trace, blocks = run.trace, run.blocks
    operators = at_rows(trace.ops.name, blocks.op)
    firsts, pair = groups(blocks.site, operators)

    def name(site_row: int, op_name: int) -> int:
        site = trace.sites[site_row]
        # Generated code is in another file at each size.
        frames = [f for f in site.stack + site.forward if owner(f.file) != Owner.RUNTIME]
        lines = tuple((frame.function, frame.line) for frame in frames)
        return names.add((lines, site.module, site.node, trace.strings[op_name]))

    numbers = np.array([name(blocks.site[row], operators[row]) for row in firsts], np.int64)[pair]
    scratch = blocks.free_ns <= at_rows(trace.ops.end_ns, blocks.op, BEFORE)
    steps = np.searchsorted(run.step_ends, blocks.alloc_ns)
    return steps << 32 | numbers << 2 | _are_gradients(run) << 1 | scratch


def _are_gradients(run: Run) -> Column:
    return is_one_of(run.trace, run.blocks.category, "gradient")


def _made_sorted(times: Column) -> Column:
    """Keep the longest sorted subsequence. Any other time becomes the one before it."""
    if (times[1:] >= times[:-1]).all():
        return times
    lasts: list[int] = []
    lengths = []
    for time in times.tolist():
        length = bisect_left(lasts, time + 1)
        lasts[length : length + 1] = [time]
        lengths.append(length)
    kept, wanted = np.full(len(times), BEFORE), len(lasts) - 1
    for position in reversed(range(len(times))):
        if lengths[position] == wanted:
            kept[position], wanted = times[position], wanted - 1
    return np.maximum.accumulate(kept)
