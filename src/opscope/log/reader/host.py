"""Reads a process's samples of host memory."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from opscope.log import host
from opscope.trace.model import HostMemory


def read_host_memory(folder: Path, closed_ns: int = 0) -> tuple[HostMemory, bool]:
    """The sound samples, and whether all were sound. A torn last row is no damage."""
    files = [folder / name for name in (host.OWN_SAMPLES, host.TIMER_SAMPLES)]
    rows = np.concatenate([_rows(file) for file in files])
    fields, checksums = rows[:, :-1], rows[:, -1]
    sound = checksums == host.checksum(fields.sum(axis=1))
    fields = fields[sound]
    if closed_ns:  # the timer may go on after the recording has stopped
        fields = fields[fields[:, 0] <= closed_ns]
    fields = fields[np.argsort(fields[:, 0], kind="stable")]
    return HostMemory(**dict(zip(host.Sample._fields, fields.T, strict=True))), bool(sound.all())


def _rows(file: Path) -> np.ndarray:
    data = file.read_bytes() if file.is_file() else b""
    width = host.ROW.size // 8
    return np.frombuffer(data, "<i8", len(data) // host.ROW.size * width).reshape(-1, width)
