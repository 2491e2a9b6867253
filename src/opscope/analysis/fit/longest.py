"""Batches that are each padded to their longest sample, up to a limit.

No two runs then have the same shapes in the same step. But a large batch soon reaches the limit,
and the steps that do so can be compared.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opscope.analysis.fit.model import Run
from opscope.analysis.fit.results import FEWEST_RUNS, Unpredictable
from opscope.trace.table import Column

_ALIKE = 0.001  # of what a step allocates


def longest_steps(runs: Sequence[Run]) -> list[Run]:
    """The largest runs, each cut to its step with the longest batch."""
    are_longest = [own >= (1 - _ALIKE) * own.max(initial=0) for own in map(_allocated, runs)]
    # One step alone shows no limit: it may hold a rare sample, which all the runs share.
    if all(own.all() for own in are_longest) or are_longest[-1].sum() < 2:
        raise Unpredictable("the batches show no greatest length")
    # The smallest batches seldom hold a sample of that length.
    return [_longest_step(run) for run in runs[-FEWEST_RUNS:]]


def _longest_step(run: Run) -> Run:
    """The blocks that are live in the step that allocates the most."""
    step = int(_allocated(run).argmax())
    begin, end = ends = run.step_ends[step : step + 2]
    live = (run.blocks.alloc_ns <= end) & (begin < run.blocks.free_ns)
    return replace(run, blocks=run.blocks.take(live), step_ends=ends)


def _allocated(run: Run) -> Column:
    """In each step but the first, which lacks the optimizer's state."""
    steps = np.searchsorted(run.step_ends, run.blocks.alloc_ns)
    return np.bincount(steps, run.blocks.size, len(run.step_ends))[1 : len(run.step_ends)]
