"""Keep the ranks' memory curves on disk, and read them back side by side, a window at a time."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from opscope.analysis.timeline import Timeline
from opscope.trace.model import NEVER
from opscope.trace.table import Column

_STRIDE = 256  # rows between the times that stay in memory
_WINDOW_ROWS = 2**17
_ROW_BYTES = 16


class Stored(NamedTuple):
    offset: int
    rows: int
    landmarks: Column


class CurveStore:
    def __init__(self, file: IO[bytes], window_rows: int = _WINDOW_ROWS) -> None:
        self._file, self._strides = file, max(window_rows // _STRIDE, 1)

    def put(self, curve: Timeline) -> Stored:
        offset = self._file.seek(0, io.SEEK_END)
        self._file.write(np.stack([curve.times, curve.levels], axis=1, dtype=np.int64).data)
        return Stored(offset, len(curve.times), curve.times[::_STRIDE].copy())

    def level_at(self, curve: Stored, time_ns: int) -> int:
        start = (int(np.searchsorted(curve.landmarks, time_ns, "right")) - 1) * _STRIDE
        return int(self._read(curve, start, start + _STRIDE).at(time_ns))

    def windows(self, curves: Sequence[Stored]) -> Iterator[tuple[Column, Column]]:
        """The times and changes of level of all `curves`, in consecutive spans of time."""
        landmarks = np.sort(np.concatenate([curve.landmarks for curve in curves]))
        positions, levels = [0] * len(curves), [0] * len(curves)
        upcoming = np.array([curve.landmarks[0] for curve in curves])
        for limit in [*landmarks[self._strides :: self._strides].tolist(), NEVER]:
            times, changes = [], []
            for number in np.flatnonzero(upcoming < limit).tolist():
                curve = curves[number]
                stop = int(np.searchsorted(curve.landmarks, limit)) * _STRIDE + 1
                piece = self._read(curve, positions[number], stop)
                taken = int(np.searchsorted(piece.times, limit))
                times.append(piece.times[:taken].copy())
                changes.append(np.diff(piece.levels[:taken], prepend=levels[number]))
                positions[number] += taken
                levels[number] = int(piece.levels[taken - 1])
                upcoming[number] = piece.times[taken] if taken < len(piece.times) else NEVER
            if times:
                yield np.concatenate(times), np.concatenate(changes)

    def _read(self, curve: Stored, start: int, stop: int) -> Timeline:
        self._file.seek(curve.offset + start * _ROW_BYTES)
        data = self._file.read((min(stop, curve.rows) - start) * _ROW_BYTES)
        rows = np.frombuffer(data, np.int64).reshape(-1, 2)
        return Timeline(rows[:, 0], rows[:, 1])
