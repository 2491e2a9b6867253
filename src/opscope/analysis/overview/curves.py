"""The memory of one side of a comparison, in a form that can be laid over the other's."""

from __future__ import annotations

import numpy as np

from opscope.analysis.diff.results import Side
from opscope.analysis.diff.window import window
from opscope.trace.model import Trace
from opscope.trace.table import Column

POINTS = 1001


def side_curves(trace: Trace, side: Side) -> dict[str, Column]:
    """For each device, the highest level in equal shares of its events.

    By time, two runs of one program would not line up: each has its own pauses.
    """
    timelines = window(trace, side.step, side.rank).timelines
    return {
        name: np.maximum.reduceat(line.levels, np.arange(POINTS) * len(line.levels) // POINTS)
        for name, line in timelines.items()
    }
