"""The samples of host memory in a process's folder: rows of i64, each ending in a checksum."""

from __future__ import annotations

import struct
from typing import NamedTuple

OWN_SAMPLES = "host"  # the process's own
TIMER_SAMPLES = "host-timer"  # those that `opscope run` takes from outside


class Sample(NamedTuple):
    """Sizes are bytes. -1 is unknown."""

    time_ns: int
    # The kernel's counts. The first three add up to the resident memory.
    anonymous: int = -1
    file_backed: int = -1
    shared: int = -1
    swapped: int = -1
    private: int = -1  # in a forked process, the anonymous pages that it shares with no other
    peak_resident: int = -1
    cgroup_used: int = -1  # without the file cache, which the kernel takes back before it kills
    cgroup_limit: int = -1
    machine_used: int = -1
    machine_total: int = -1
    oom_kills: int = -1  # so far, in the cgroup
    # Only the process itself knows the rest. These sizes count pages that were never touched too.
    tensors: int = -1  # those that torch allocated on the CPU
    numpy: int = -1
    python: int = -1
    pinned: int = -1
    malloc_free: int = -1
    allocated: int = -1  # all but tensors, from an arbitrary base
    warm_up: int = -1  # how much of that came with imports, compiling and opscope's own tracing
    allocations: int = -1  # of tensors so far, which measure progress where there are no steps
    steps: int = -1  # so far; in a DataLoader worker, batches

    @property
    def resident(self) -> int:
        return self.anonymous + self.file_backed + self.shared

    @property
    def without_warm_up(self) -> int:
        return self.allocated - self.warm_up


ROW = struct.Struct(f"<{len(Sample._fields) + 1}q")


def checksum(total: int) -> int:
    """Of the sum of a row's fields. Its complement, so that a row of zeros is no sample."""
    return ~total


def pack(sample: Sample) -> bytes:
    return ROW.pack(*sample, checksum(sum(sample)))


def unpack(data: bytes) -> list[Sample]:
    whole = data[: len(data) - len(data) % ROW.size]
    return [Sample(*row) for *row, check in ROW.iter_unpack(whole) if check == checksum(sum(row))]
