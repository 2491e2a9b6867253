"""The moments at which a viewer knows a device's memory."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from opscope.analysis.timeline import allocated, reserved
from opscope.trace.model import BEFORE, Trace
from opscope.trace.table import Column

_OOMS_IN_DETAIL = 2


@dataclass(eq=False)
class Moments:
    times: Column
    order: Column  # each one's position among all the device's moments
    allocated: Column
    reserved: Column | None
    landmarks: Column  # the times of the peak, the last failed requests and the end

    def __len__(self) -> int:
        return len(self.times)

    def take(self, rows: Column) -> Moments:
        held = None if self.reserved is None else self.reserved[rows]
        return Moments(
            self.times[rows], self.order[rows], self.allocated[rows], held, self.landmarks
        )


def every_moment(trace: Trace, device: str, end_ns: int) -> Moments:
    """Each time at which a level changed or a request failed, as far back as detail was kept."""
    used, held = allocated(trace, device), reserved(trace, device)
    failures = trace.ooms.time_ns[trace.ooms.device == trace.strings.find(device)]
    detail_ns = max((process.detail_from_ns for process in trace.processes), default=0)
    start = min(detail_ns or BEFORE, used.peak_ns)
    parts = [used.times, held.times if held else used.times[:0], failures, [start, end_ns]]
    times = np.sort(np.concatenate(parts), kind="stable")
    times = times[np.append(True, times[1:] != times[:-1]) & (times >= start)]
    levels = used.at(times)
    landmarks = np.array([times[levels.argmax()], *failures[-_OOMS_IN_DETAIL:], times[-1]])
    return Moments(
        times, np.arange(len(times)), levels, held.at(times) if held else None, landmarks
    )


def windows(moments: Moments, count: int) -> list[tuple[int, int]]:
    """The first and last row of a run around each landmark: about `count` moments in all."""
    width = min(count // len(moments.landmarks), len(moments) - 1)
    centres = np.searchsorted(moments.times, moments.landmarks)
    starts = np.clip(centres - width // 2, 0, len(moments) - 1 - width)
    return [(start, start + width) for start in starts.tolist()]


def thin(moments: Moments, count: int) -> Moments:
    """At most about `count` moments: all those near a landmark, and the highest elsewhere."""
    if len(moments) <= count:
        return moments
    spans, times = max(count // 16, 1), moments.times
    by_order = np.linspace(0, len(moments), spans + 1).astype(np.int64)
    # A quiet stretch has few events but takes up room on a time axis, so time has its own spans.
    offsets = np.linspace(0, times[-1] - times[1], spans // 4 + 2).astype(np.int64)
    by_time = np.unique(np.searchsorted(times, times[1] + offsets))
    rows: list[Column | list[int]] = [
        [0, 1],
        _highest(moments.allocated, by_order),
        _highest(moments.allocated, by_time),
        by_time - 1,
        [0 if moments.reserved is None else int(moments.reserved.argmax())],
        *(np.arange(first, last + 1) for first, last in windows(moments, count * 3 // 4)),
    ]
    return moments.take(np.unique(np.concatenate(rows)).astype(np.int64))


def _highest(levels: Column, edges: Column) -> list[int]:
    return [low + int(levels[low:high].argmax()) for low, high in pairwise(edges.tolist())]
