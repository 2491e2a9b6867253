"""Each step's lowest level as a share of its highest. A leak drives it up, step after step."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from opscope.analysis.results import StepRatio
from opscope.analysis.steps import main_steps
from opscope.analysis.timeline import Timeline
from opscope.trace.model import Steps, Trace

_SLICE = 1 << 16


def step_ratios(trace: Trace, timeline: Timeline) -> list[StepRatio]:
    """The steps with the lowest and the highest ratio. The first is a warm-up, and is left out."""
    steps = main_steps(trace)
    known = np.arange(len(steps)) > 0
    for process in trace.processes:
        for begin_ns, end_ns in [(0, process.detail_from_ns), *process.folded]:
            known &= (steps.end_ns < begin_ns) | (end_ns <= steps.begin_ns)
    steps = steps.take(known)
    parts = (steps.take(slice(at, at + _SLICE)) for at in range(0, len(steps), _SLICE))
    found = [each for part in parts for each in _extremes(part, timeline)]
    return [pick(found, key=lambda each: each.ratio) for pick in (min, max) if found]


def _extremes(steps: Steps, timeline: Timeline) -> Iterator[StepRatio]:
    edges = np.maximum.accumulate(np.stack([steps.begin_ns, steps.end_ns], axis=1).ravel())
    lows, highs = timeline.lowest(edges)[::2], timeline.highest(edges)[::2]
    rows = np.flatnonzero(highs > 0)
    ratios = lows[rows] / highs[rows]
    for row in rows[[ratios.argmin(), ratios.argmax()]] if len(rows) else ():
        low, high = int(lows[row]), int(highs[row])
        yield StepRatio(int(steps.number[row]), low, high, low / high)
