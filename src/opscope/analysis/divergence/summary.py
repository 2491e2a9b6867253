"""How many values of two runs differ, and how the difference grows."""

from __future__ import annotations

import numpy as np

from opscope.analysis.divergence.pairs import Pairs
from opscope.analysis.divergence.results import Level, ValueComparison
from opscope.analysis.divergence.run import Run
from opscope.trace.table import Column, Pool

_PLOTTED_STEPS, _PLOTTED_MODULES, _PLOTTED_QUANTILE = 60, 200, 0.9


class Tally:
    """Adds up the windows of a comparison."""

    def __init__(self, step_offset: int) -> None:
        self._total = ValueComparison(
            compared=0, differing=0, only_a=0, only_b=0, step_offset=step_offset
        )
        self._by_step: dict[int, float] = {}
        self._counted_from_ns: list[int | None] = [None, None]

    def add_equal(self, steps: Column) -> None:
        self._total.compared += len(steps)
        self._add_steps(steps, np.zeros(len(steps)))

    def add(self, pairs: Pairs, rows: slice) -> None:
        b, total = pairs.b, self._total
        total.only_a += self._count_unpaired(0, pairs.a, pairs.in_a, rows.stop)
        total.only_b += self._count_unpaired(1, b, pairs.in_b, rows.stop)
        total.compared += rows.stop - rows.start
        total.differing += int((pairs.differs & ~pairs.reads_unwritten)[rows].sum())
        same_size = pairs.a.elements[pairs.in_a] == b.elements[pairs.in_b]
        total.other_sizes += int((~same_size)[rows].sum())
        difference = (np.minimum(pairs.difference, 1) * (same_size & ~pairs.reads_unwritten))[rows]
        steps = b.trace.steps.number[b.trace.steps.process == b.process]
        # What follows the last step is plotted with it.
        step = np.minimum(b.step[pairs.in_b[rows]], steps.max(initial=0))
        self._add_steps(step, difference)
        if not total.by_module:
            total.by_module = _by_module(pairs, rows, step, difference)

    def _count_unpaired(self, side: int, run: Run, paired: Column, stop: int) -> int:
        """Of those before the pair `stop`. A window comes again while the other run catches up."""
        if self._counted_from_ns[side] == run.begin_ns:
            return 0
        self._counted_from_ns[side] = run.begin_ns
        results = run.results[run.time_ns[run.results] >= run.begin_ns]
        judged = results[results < paired[stop]] if stop < len(paired) else results
        return int(np.isin(judged, paired, invert=True).sum())

    def _add_steps(self, step: Column, difference: Column) -> None:
        if len(firsts := _spread(np.unique(step))):
            groups = np.split(difference, np.searchsorted(step, firsts[1:]))
            for first, group in zip(firsts.tolist(), groups, strict=True):
                self._by_step[first] = max(self._by_step.get(first, 0), _level(group))

    def comparison(self) -> ValueComparison:
        if self._total.differing:
            steps, levels = np.array(list(self._by_step)), list(self._by_step.values())
            rows = _spread(np.arange(len(steps)))
            highest = np.maximum.reduceat(levels, rows).tolist()
            self._total.by_step = list(map(Level, map(str, steps[rows]), highest))
        return self._total


def _spread(items: Column) -> Column:
    return items[:: max(-(-len(items) // _PLOTTED_STEPS), 1)]


def _by_module(pairs: Pairs, judged: slice, step: Column, difference: Column) -> list[Level]:
    """In the first step whose forward pass differs."""
    trace, modules = pairs.b.trace, Pool()
    forward = np.array([modules.add("" if site.node else site.module) for site in trace.sites])
    module = forward[trace.ops.site[pairs.op_b[judged]]]
    in_module = module != modules.find("")
    rows = np.flatnonzero(in_module & np.isin(step, step[in_module & (difference > 0)][:1]))
    order = list(dict.fromkeys(module[rows].tolist()))[:_PLOTTED_MODULES]
    return [Level(modules[m], _level(difference[rows[module[rows] == m]])) for m in order]


def _level(differences: Column) -> float:
    return float(f"{np.quantile(differences, _PLOTTED_QUANTILE):.3g}")
