"""Estimate the difference that rounding has built up between two runs."""

from __future__ import annotations

import numpy as np

from opscope.trace.table import Column

OVER_NOISE = 10  # times that difference is still taken for rounding
NOT_NOISE = 0.3  # a larger difference is from cancellation, or from a value that nothing uses
_GROUP, _QUANTILE = 64, 0.9


class Noise:
    """Arrays have one item a pair. Its parent is the pair that passed a difference on to it.

    A difference counts if it began as rounding, or if it is no larger than rounding is by now.
    Otherwise two values that were paired by mistake would hide every later change.
    """

    def __init__(self, difference: Column, rounding: Column, parent: Column, level: float) -> None:
        roots = parent
        while not np.array_equal(further := roots[roots], roots):
            roots = further
        self._counted = np.zeros(len(difference))
        levels = np.full(-(-len(difference) // _GROUP) + 1, level)
        is_small = np.ones(len(difference), bool)
        for group in np.unique(np.flatnonzero(difference) // _GROUP).tolist():
            rows = slice(group * _GROUP, (group + 1) * _GROUP)
            own = difference[rows]
            is_small[rows] = own <= np.maximum(rounding[rows], OVER_NOISE * level)
            counts = (is_small[rows] | is_small[roots[rows]]) & (own < NOT_NOISE)
            self._counted[rows] = np.where(counts, own, 0)
            levels[group + 1] = level = max(level, _usual(self._counted[rows]))
        # Before each pair, at its highest so far.
        self.levels = np.repeat(np.maximum.accumulate(levels), _GROUP)[: len(difference)]

    def at(self, pair: int) -> float:
        return max(self.levels[pair], _usual(self._counted[max(pair - _GROUP, 0) : pair]))


def _usual(differences: Column) -> float:
    """Of a few, the highest."""
    return float(np.sort(differences)[int(len(differences) * _QUANTILE)]) if len(differences) else 0
