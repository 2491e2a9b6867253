"""The peak of a device that several ranks use, from their curves and their parts in it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from opscope.analysis.breakdown import NO_MODULE, NO_SCOPE, UNKNOWN, LineTotals
from opscope.analysis.outline import Outline
from opscope.analysis.results import Device, LineBytes
from opscope.analysis.timeline import Timeline, accumulate
from opscope.trace.model import BEFORE
from opscope.trace.table import Column


class Sum(NamedTuple):
    peak: int
    peak_ns: int
    timeline: list[int]


def add_up(windows: Iterable[tuple[Column, Column]], span: tuple[int, int]) -> Sum:
    """Each window has the times and changes of level of all ranks, later than the one before."""
    outline = Outline(*span)
    peak, peak_ns = 0, BEFORE
    level, since = 0, BEFORE
    for times, changes in windows:
        # Each begins with the last level of the one before, and drops to 0 after its own last.
        last = int(times.max())
        curve = accumulate(np.append(since, times), np.append(level, changes))
        level, since = int(curve.levels[-1]), last
        if curve.peak > peak:
            peak, peak_ns = curve.peak, curve.peak_ns
        ended = Timeline(np.append(curve.times, last + 1), np.append(curve.levels, 0))
        outline.add(ended, np.sort(times[changes != 0]))
    outline.add(accumulate(np.array([since]), np.array([level])), np.zeros(0, np.int64))
    return Sum(peak, peak_ns, outline.points())


class SharedPeak:
    """Adds up the ranks' parts in `device`'s peak, one at a time."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._divisions: dict[str, Counter[str]] = {
            name: Counter() for name in ("by_category", "by_module", "by_scope")
        }
        self._lines = LineTotals()

    def add(self, part: Device) -> None:
        for name, total in self._divisions.items():
            total.update(getattr(part, name))
        self._lines.add(part.by_line)
        device = self._device
        if part.peak_location or part.peak_op:  # this rank's allocation reached the peak
            device.peak_location, device.peak_op = part.peak_location, part.peak_op
            device.peak_step = part.peak_step
        elif device.peak_step is None and not (device.peak_location or device.peak_op):
            device.peak_step = part.peak_step

    def result(self) -> Device:
        device = self._device
        if unexplained := device.peak_allocated_bytes - self._divisions["by_category"].total():
            self._lines.add([LineBytes("", 0, unexplained)])  # a rank could not be read again
            unknowns = UNKNOWN, NO_MODULE, NO_SCOPE
            for total, unknown in zip(self._divisions.values(), unknowns, strict=True):
                total[unknown] += unexplained
        for name, total in self._divisions.items():
            setattr(device, name, dict(total.most_common()))
        device.by_line = self._lines.largest_first()
        return device
