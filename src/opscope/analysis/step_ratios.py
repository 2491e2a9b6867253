"""Each step's lowest level as a share of its highest. A leak drives it up, step after step."""

from __future__ import annotations

import numpy as np

from opscope.analysis.results import StepRatio
from opscope.analysis.steps import main_steps
from opscope.analysis.timeline import Timeline
from opscope.trace.model import Trace


def step_ratios(trace: Trace, timeline: Timeline) -> list[StepRatio]:
    """The steps with the lowest and the highest ratio. The first is a warm-up, and is left out."""
    steps = main_steps(trace).take(slice(1, None))
    steps = steps.take(
        steps.begin_ns >= max((p.detail_from_ns for p in trace.processes), default=0)
    )
    if not len(steps):
        return []
    edges = np.maximum.accumulate(np.stack([steps.begin_ns, steps.end_ns], axis=1).ravel())
    lows, highs = timeline.lowest(edges)[::2], timeline.highest(edges)[::2]
    rows = np.flatnonzero(highs > 0)
    ratios = lows[rows] / highs[rows]
    return [
        StepRatio(
            int(steps.number[rows[k]]), int(lows[rows[k]]), int(highs[rows[k]]), float(ratios[k])
        )
        for k in ((ratios.argmin(), ratios.argmax()) if len(rows) else ())
    ]
