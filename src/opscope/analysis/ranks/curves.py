"""Add up the memory curves of any number of ranks, a window of time at a time."""

from __future__ import annotations

import io
from collections.abc import Hashable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from opscope.analysis.outline import Outline
from opscope.analysis.timeline import Timeline, accumulate
from opscope.trace.model import BEFORE, NEVER
from opscope.trace.table import Column

HOST = "host"
# By a device and "allocated" or "reserved", or by HOST and a kind of host memory.
Curves = dict[tuple[str, str], Timeline]

_STRIDE = 256  # rows between the times that stay in memory
_WINDOW_ROWS = 2**17
_ROW_BYTES = 16


class Sum(NamedTuple):
    peak: int
    peak_ns: int
    timeline: list[int]


class _Stored(NamedTuple):
    offset: int
    rows: int
    stride_times: Column  # the first time of each stride


class CurveStore:
    """Keeps curves in a scratch file, each under a key."""

    def __init__(self, scratch: IO[bytes], window_rows: int = _WINDOW_ROWS) -> None:
        self._file, self._strides = scratch, max(window_rows // _STRIDE, 1)
        self._curves: dict[Hashable, _Stored] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._curves

    def put(self, key: Hashable, curve: Timeline) -> None:
        offset = self._file.seek(0, io.SEEK_END)
        self._file.write(np.stack([curve.times, curve.levels], axis=1, dtype=np.int64).data)
        self._curves[key] = _Stored(offset, len(curve.times), curve.times[::_STRIDE].copy())

    def level_at(self, key: Hashable, time_ns: int) -> int:
        if key not in self:
            return 0
        curve = self._curves[key]
        start = (int(np.searchsorted(curve.stride_times, time_ns, "right")) - 1) * _STRIDE
        return int(self._read(curve, start, start + _STRIDE).at(time_ns))

    def add_up(self, keys: Sequence[Hashable], span: tuple[int, int]) -> Sum:
        outline = Outline(*span)
        peak, peak_ns = 0, BEFORE
        level, since = 0, BEFORE
        for times, changes in self._windows([self._curves[key] for key in keys if key in self]):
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

    def _windows(self, curves: Sequence[_Stored]) -> Iterator[tuple[Column, Column]]:
        """The times and changes of level of all `curves`, in consecutive spans of time."""
        if not curves:
            return
        stride_times = np.sort(np.concatenate([curve.stride_times for curve in curves]))
        positions, levels = [0] * len(curves), [0] * len(curves)
        upcoming = np.array([curve.stride_times[0] for curve in curves])
        for limit in [*stride_times[self._strides :: self._strides].tolist(), NEVER]:
            times, changes = [], []
            for number in np.flatnonzero(upcoming < limit).tolist():
                curve = curves[number]
                stop = int(np.searchsorted(curve.stride_times, limit)) * _STRIDE + 1
                piece = self._read(curve, positions[number], stop)
                taken = int(np.searchsorted(piece.times, limit))
                times.append(piece.times[:taken].copy())
                changes.append(np.diff(piece.levels[:taken], prepend=levels[number]))
                positions[number] += taken
                levels[number] = int(piece.levels[taken - 1])
                upcoming[number] = piece.times[taken] if taken < len(piece.times) else NEVER
            if times:
                yield np.concatenate(times), np.concatenate(changes)

    def _read(self, curve: _Stored, start: int, stop: int) -> Timeline:
        self._file.seek(curve.offset + start * _ROW_BYTES)
        data = self._file.read((min(stop, curve.rows) - start) * _ROW_BYTES)
        rows = np.frombuffer(data, np.int64).reshape(-1, 2)
        return Timeline(rows[:, 0], rows[:, 1])
