"""What filled each device's time: compute, communication, copies, or nothing."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from opscope.analysis.results import DeviceTime, KernelCost
from opscope.trace.model import KernelKind, Kernels, Trace
from opscope.trace.table import Column

_NO_OPERATOR = "(no operator)"


def device_time(trace: Trace) -> dict[str, DeviceTime]:
    """One entry a device. Ranks that each have a device of one name get one entry each."""
    kernels = trace.kernels
    ranks = np.array([-1 if p.rank is None else p.rank for p in trace.processes])
    result = {}
    for device in np.flatnonzero(np.bincount(kernels.device)):
        rows = np.flatnonzero(kernels.device == device)
        rank_of_row = ranks[kernels.process[rows]]
        users = sorted(set(rank_of_row.tolist()))
        for rank in users:
            name = trace.strings[device]
            name += f" (rank {rank})" if len(users) > 1 and rank >= 0 else ""
            result[device, rank] = name, _divide(trace, kernels.take(rows[rank_of_row == rank]))
    return dict(result[key] for key in sorted(result, key=lambda k: (k[1], result[k][0])))


def _divide(trace: Trace, kernels: Kernels) -> DeviceTime:
    order = np.argsort(kernels.begin_ns, kind="stable")
    begin, end, kind = kernels.begin_ns[order], kernels.end_ns[order], kernels.kind[order]

    def covered(rows: Column) -> int:
        """The length of the union of these tasks."""
        reach = np.maximum.accumulate(end[rows])
        uncovered_from = np.maximum(begin[rows], np.append(begin[0], reach[:-1]))
        return int(np.maximum(reach - uncovered_from, 0).sum())

    span = int(end.max() - begin[0])
    compute = covered(kind == KernelKind.COMPUTE)
    duration = kernels.end_ns - kernels.begin_ns
    computes = kernels.kind == KernelKind.COMPUTE
    return DeviceTime(
        span_ns=span,
        compute_ns=compute,
        communication_ns=covered(kind == KernelKind.COMMUNICATION),
        exposed_communication_ns=covered(kind != KernelKind.COPY) - compute,
        copy_ns=covered(kind == KernelKind.COPY),
        idle_ns=span - covered(np.ones(len(kind), bool)),
        by_kernel=_costs(kernels.name[computes], duration[computes], trace.strings.__getitem__),
        by_op=_costs(
            _operator_names(trace, kernels)[computes],
            duration[computes],
            lambda name: trace.strings[name] or _NO_OPERATOR,
        ),
        by_stream=_costs(kernels.stream, duration, lambda s: str(s) if s >= 0 else "unknown"),
    )


def _operator_names(trace: Trace, kernels: Kernels) -> Column:
    """The operator that launched each kernel: the innermost one known, or the vendor's type."""
    is_torch_name = np.zeros(len(trace.strings), bool)
    for name in np.flatnonzero(np.bincount(kernels.type)):
        is_torch_name[name] = "::" in trace.strings[name]
    names = kernels.type.copy()
    rows = (kernels.op >= 0) & ~is_torch_name[names]
    names[rows] = trace.ops.name[kernels.op[rows]]
    return names


def _costs(keys: Column, duration: Column, name: Callable[[int], str]) -> list[KernelCost]:
    distinct, group, calls = np.unique(keys, return_inverse=True, return_counts=True)
    times = np.zeros(len(distinct), np.int64)
    np.add.at(times, group, duration)
    rows = zip(map(name, distinct.tolist()), calls.tolist(), times.tolist(), strict=True)
    return sorted((KernelCost(*row) for row in rows), key=lambda cost: (-cost.time_ns, cost.name))
