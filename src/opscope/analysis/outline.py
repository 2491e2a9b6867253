"""The few points of a sparkline."""

from __future__ import annotations

import numpy as np

from opscope.analysis.timeline import Timeline, equal_spans
from opscope.trace.table import Column

OUTLINE_POINTS = 60
_OUTLINE_SPANS = 256 * OUTLINE_POINTS


class Outline:
    """Spans of time with no event are left out, since imports take most of a short run."""

    def __init__(self, begin_ns: int, end_ns: int) -> None:
        self.edges = equal_spans(begin_ns, end_ns, _OUTLINE_SPANS)
        self._highest = np.zeros(_OUTLINE_SPANS, np.int64)
        self._busy = np.zeros(_OUTLINE_SPANS, bool)
        self._busy[[0, -1]] = True

    def add(self, curve: Timeline, event_ns: Column) -> None:
        """The whole curve, or one stretch of it that is 0 elsewhere, and its sorted events."""
        np.maximum(self._highest, curve.highest(self.edges), out=self._highest)
        self._busy |= np.diff(np.searchsorted(event_ns, self.edges)) > 0

    def points(self) -> list[int]:
        levels = self._highest[self._busy]
        return np.maximum.reduceat(
            levels, np.arange(OUTLINE_POINTS) * len(levels) // OUTLINE_POINTS
        ).tolist()
