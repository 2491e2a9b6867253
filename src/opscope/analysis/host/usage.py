"""How much host memory the processes had, and of what kinds."""

from __future__ import annotations

import numpy as np

from opscope.analysis.outline import OUTLINE_POINTS
from opscope.analysis.results import Host
from opscope.analysis.timeline import equal_spans, sampled
from opscope.trace.columns import rows_by_group
from opscope.trace.model import NEVER, HostMemory, Trace
from opscope.trace.table import Column

KIND_NAMES = {
    "tensors": "tensors",
    "numpy": "NumPy arrays",
    "python": "Python objects",
    "native": "other native memory",
    "pinned": "pinned cache",
    "malloc_free": "kept by malloc",
    "mapped_files": "mapped files",
    "shared": "shared memory",
    "copied": "copied by forked workers",
    "unknown": "unknown",
}
_MAPPED_BY_SEVERAL = ("mapped_files", "shared")  # only the process with most of each counts

Levels = dict[str, Column]


def samples_of(trace: Trace, process: int) -> HostMemory:
    return trace.host_memory.take(trace.host_memory.process == process)


def host_usage(trace: Trace) -> Host | None:
    times, levels = curve(trace)
    if not len(times):
        return None
    total, samples = resident(levels), trace.host_memory
    edges = equal_spans(times[0], times[-1], OUTLINE_POINTS)
    return Host(
        peak_resident_bytes=int(total.max()),
        final_resident_bytes=int(total[-1]),
        limit_bytes=_known(samples.cgroup_limit.max()),
        machine_bytes=_known(samples.machine_total.max()),
        peak_cgroup_bytes=_known(samples.cgroup_used.max()),
        by_kind=by_kind(levels, int(total.argmax())),
        timeline=sampled(times, total).highest(edges).tolist(),
    )


def resident(levels: Levels) -> Column:
    return np.sum(list(levels.values()), axis=0)


def by_kind(levels: Levels, row: int) -> dict[str, int]:
    sizes = {kind: int(level[row]) for kind, level in levels.items()}
    return dict(sorted(sizes.items(), key=lambda item: -item[1]))


def headroom(trace: Trace, process: int) -> int | None:
    """What was left at the process's last sample, of its cgroup's limit or the machine's memory."""
    samples = samples_of(trace, process)
    if not len(samples):
        return None
    pairs = (
        (samples.cgroup_used, samples.cgroup_limit),
        (samples.machine_used, samples.machine_total),
    )
    left = [int(limit[-1] - used[-1]) for used, limit in pairs if min(used[-1], limit[-1]) >= 0]
    return max(min(left), 0) if left else None


def curve(trace: Trace) -> tuple[Column, Levels]:
    """Times, and the resident bytes of each kind from then on, summed over the processes."""
    table = trace.host_memory
    if not len(table):
        return np.zeros(0, np.int64), {}
    numbers = np.unique(table.process)
    curves = [_process_curve(table.take(rows)) for rows in rows_by_group(table.process)]
    for kind in _MAPPED_BY_SEVERAL:
        most = max(curves, key=lambda each: each[1][kind].max())[1]
        for _, levels in curves:
            levels[kind] = levels[kind] * (levels is most)

    # Each curve becomes its changes, the last of which takes an ended process away.
    times = []
    for number, (own, _) in zip(numbers, curves, strict=True):
        process = trace.processes[number]
        end = NEVER if process.state == "running" else max(process.end_ns, own[-1]) + 1
        times.append(np.append(own, end))
    merged = np.concatenate(times)
    order = np.argsort(merged, kind="stable")
    order = order[merged[order] <= max(own[-1] for own, _ in curves)]
    changes = {
        kind: np.concatenate([np.diff(levels[kind], prepend=0, append=0) for _, levels in curves])
        for kind in KIND_NAMES
    }
    return merged[order], {kind: np.cumsum(change[order]) for kind, change in changes.items()}


def _process_curve(samples: HostMemory) -> tuple[Column, Levels]:
    levels = _divide(samples)
    # The kernel's high-water mark shows a peak that came and went between two samples.
    total = samples.anonymous + samples.file_backed + samples.shared
    after = np.flatnonzero(np.diff(samples.peak_resident) > 0) + 1
    nearest = np.where(total[after] > total[after - 1], after, after - 1)
    missed = samples.peak_resident[after] - total[nearest]
    after, nearest, missed = after[missed > 0], nearest[missed > 0], missed[missed > 0]
    peaks = {kind: level[nearest] for kind, level in levels.items()}
    peaks["unknown"] += missed
    times = np.insert(samples.time_ns, after, samples.time_ns[after] - 1)
    return times, {kind: np.insert(level, after, peaks[kind]) for kind, level in levels.items()}


def _divide(samples: HostMemory) -> Levels:
    """The kinds take resident pages in turn, those that are surest to have been touched first."""
    is_own = samples.allocations >= 0
    nearest = _nearest_own(samples, np.flatnonzero(is_own))
    own = samples.take(nearest)
    forked = own.private >= 0
    left = np.where(forked, own.private + samples.anonymous - own.anonymous, samples.anonymous)
    left = np.maximum(left, 0)

    def take(claim: Column) -> Column:
        taken = np.clip(claim, 0, left)
        left[:] -= taken
        return taken

    levels = {"mapped_files": np.maximum(samples.file_backed, 0)}
    pinned_as_shared = np.clip(own.pinned, 0, np.maximum(samples.shared, 0))
    levels["shared"] = np.maximum(samples.shared, 0) - pinned_as_shared
    levels["pinned"] = pinned_as_shared + take(own.pinned - pinned_as_shared)
    inherited = own.anonymous - own.private
    levels["copied"] = take(forked * (inherited[0] - inherited))
    levels["python"] = take(own.python)
    # The libraries' own memory is there from the first sample on.
    at_start = left[0] - own.tensors[0] - own.numpy[0] - own.malloc_free[0]
    native = take(np.full(len(left), at_start * is_own[nearest[0]]))
    data = take(own.tensors + own.numpy)
    levels["tensors"] = (data * (own.tensors / np.maximum(own.tensors + own.numpy, 1))).astype(int)
    levels["numpy"] = data - levels["tensors"]
    levels["malloc_free"] = take(own.malloc_free - forked * own.malloc_free[0])
    levels["native"] = native + take(left[nearest] * is_own[nearest])
    levels["unknown"] = left
    return levels


def _nearest_own(samples: HostMemory, own: Column) -> Column:
    """A timer's sample is divided as the process's own before or after it, whichever is alike."""
    rows = np.arange(len(samples))
    if not len(own):
        return rows
    before = own[np.maximum(np.searchsorted(own, rows, side="right") - 1, 0)]
    after = own[np.minimum(np.searchsorted(own, rows), len(own) - 1)]
    to_before, to_after = (abs(samples.anonymous - samples.anonymous[n]) for n in (before, after))
    return np.where(to_after < to_before, after, before)


def _known(size: np.integer) -> int | None:
    return int(size) if size >= 0 else None
