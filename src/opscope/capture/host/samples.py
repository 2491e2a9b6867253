"""A file of samples that stays small however long the job runs."""

from __future__ import annotations

import contextlib
from itertools import groupby
from pathlib import Path

from opscope.capture.files import File, write_whole
from opscope.log import contract, host

_MAX_ROWS = 4096


class SampleFile:
    """Each sample is one write, so it outlives SIGKILL. One that cannot be written is lost."""

    def __init__(self, path: Path, max_size: int) -> None:
        self._path = path
        self._max_rows = min(_MAX_ROWS, max_size // contract.SHARES // 4 // host.ROW.size)
        self._rows = 0
        self._file: File | None = None

    def append(self, sample: host.Sample) -> None:
        with contextlib.suppress(OSError):
            self._file = self._file or File(self._path)
            self._file.write(host.pack(sample), self._rows * host.ROW.size)
            self._rows += 1
            if self._rows >= self._max_rows:
                self._rewrite(thin(host.unpack(self._path.read_bytes())))

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _rewrite(self, samples: list[host.Sample]) -> None:
        write_whole(self._path, b"".join(map(host.pack, samples)))
        self.close()
        self._rows = len(samples)


def thin(samples: list[host.Sample]) -> list[host.Sample]:
    """About half as many: the newest, and the extremes of equal stretches of the time before."""
    if len(samples) < 16:
        return samples
    stretches = len(samples) // 8
    old, new = samples[:-stretches], samples[-stretches:]
    begin, length = old[0].time_ns, (old[-1].time_ns - old[0].time_ns) // stretches + 1
    kept = {old[0]}
    for _, group in groupby(old, lambda sample: (sample.time_ns - begin) // length):
        stretch = list(group)
        kept.add(max(stretch, key=lambda sample: sample.resident))
        kept.add(min(stretch, key=lambda sample: (sample.allocated, sample.resident)))
        kept.add(max(stretch, key=lambda sample: sample.cgroup_used))
    return sorted(kept) + new
