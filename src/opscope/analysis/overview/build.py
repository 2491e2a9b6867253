"""Make the overview of one trace: its devices, steps, marks and tables."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from opscope.analysis.host.usage import KIND_NAMES, curve, resident
from opscope.analysis.overview import payload
from opscope.analysis.overview.bands import host_division, peak_divisions
from opscope.analysis.overview.memory import Renumbering, device_memory, relative
from opscope.analysis.ranks.deaths import death_of
from opscope.analysis.ranks.table import main_peak
from opscope.analysis.results import Device, DeviceTime, Finding, Host, Report, WhatIf
from opscope.analysis.steps import main_steps
from opscope.analysis.timeline import accumulate
from opscope.trace.lookup import on_device
from opscope.trace.model import KernelKind, Kernels, Trace
from opscope.trace.table import Column

MOST_BLOCKS = 120_000  # listed one by one in a page, over all its ranks and devices
_FEWEST_BLOCKS = 2000
_MOST_RANKS = 8
_MOST_STEPS = 20_000
_MOST_MARKS = 2000
_PEAK_ROWS = 7
_ACTIVITY_SPANS = 2000
_HOST_SAMPLES = 2000
_HOST_KINDS = 4


def ranks_to_show(report: Report) -> list[int]:
    """The first to die, one for each finding, the fullest, and then the lowest."""
    rows = [row for row in report.ranks if row.state not in ("missing", "unreadable")]
    readable = {row.rank for row in rows}
    wanted = [
        *(row.rank for row in rows if row.first_to_die),
        *(finding.ranks[0] for finding in report.findings if finding.ranks),
        *(row.rank for row in sorted(rows, key=main_peak)[-1:] + rows),
    ]
    return sorted([rank for rank in dict.fromkeys(wanted) if rank in readable][:_MOST_RANKS])


def overview(
    trace: Trace, report: Report, shown: Sequence[Finding], most_blocks: int = MOST_BLOCKS
) -> payload.Overview:
    """`report` is the trace's own. The findings `shown` on the page may be those of its job."""
    begin, end = trace.span()
    names = Renumbering(trace)
    own = [_own_finding(finding, report) for finding in shown]
    highlights = [finding.blocks if finding else [] for finding in own]
    counts = np.bincount(trace.blocks.device, minlength=len(trace.strings))
    devices = []
    for name in _device_names(report):
        device, time = report.devices.get(name), report.device_time.get(name)
        memory = None
        if device:
            limit = most_blocks * int(counts[trace.strings.find(name)]) // max(len(trace.blocks), 1)
            memory = device_memory(trace, name, names, highlights, max(limit, _FEWEST_BLOCKS))
        peak = _peak(device) if device else None
        kernels = _kernel_time(time, activity(trace, name)) if time else None
        whole_run = _step_memory(trace, name)
        changes = [_what_if(each, begin) for each in report.what_if if each.device == name]
        devices.append(payload.DeviceOverview(name, peak, memory, whole_run, kernels, changes))
    every_step = main_steps(trace)
    steps = every_step.take(_evenly(len(every_step), _MOST_STEPS))
    marks = trace.marks.take(_evenly(len(trace.marks), _MOST_MARKS))
    death = death_of(trace)
    dropped = [(begin, each.detail_from_ns) for each in trace.processes if each.detail_from_ns]
    summarised = dropped + trace.folded_spans()
    return payload.Overview(
        timed=trace.timed,
        has_uses="accesses" in trace.features,
        devices=devices,
        step_time=report.step_time,
        host=_host(trace, report.host) if report.host else None,
        steps=payload.StepColumns(
            relative(steps.begin_ns, begin),
            relative(steps.end_ns, begin),
            steps.number,
            left_out=len(every_step) - len(steps),
        ),
        marks=payload.MarkColumns(
            relative(marks.time_ns, begin),
            names.strings(marks.name),
            left_out=len(trace.marks) - len(marks),
        ),
        operators=payload.first_rows(report.operators),
        summarised=[(max(low - begin, 0), high - begin) for low, high in summarised],
        death=death.how if death else None,
        finding_times=[_time_of(a or b, begin, end) for a, b in zip(own, shown, strict=True)],
        catalogue=names.catalogue(),
    )


def _own_finding(shown: Finding, report: Report) -> Finding | None:
    def likeness(own: Finding) -> tuple[bool, bool, bool]:
        return own.holder == shown.holder, own.op == shown.op, own.message == shown.message

    alike = (f for f in report.findings if (f.kind, f.location) == (shown.kind, shown.location))
    return max(alike, key=likeness, default=None)


def _time_of(finding: Finding, begin_ns: int, end_ns: int) -> int | None:
    if finding.time_ns is not None:
        return finding.time_ns - begin_ns
    return end_ns - begin_ns if finding.kind == "crash" else None


def _device_names(report: Report) -> list[str]:
    """Those that ran kernels come first, and then the fullest."""
    peaks = {name: device.peak_allocated_bytes for name, device in report.devices.items()}
    names = dict.fromkeys([*peaks, *report.device_time])
    return sorted(names, key=lambda name: (name not in report.device_time, -peaks.get(name, 0)))


def _peak(device: Device) -> payload.Peak:
    return payload.Peak(
        allocated=device.peak_allocated_bytes,
        reserved=device.peak_reserved_bytes,
        driver=device.peak_driver_bytes,
        capacity=device.capacity_bytes,
        final=device.final_allocated_bytes,
        approximate=device.approximate,
        lower_bound=device.lower_bound,
        time=device.peak_time_ns,
        step=device.peak_step,
        op=device.peak_op,
        divisions=peak_divisions(device, _PEAK_ROWS),
    )


def _what_if(change: WhatIf, begin_ns: int) -> payload.WhatIfCurve:
    return payload.WhatIfCurve(
        change=change.change,
        peak=change.peak_allocated_bytes,
        how=change.how,
        cost=change.cost,
        fits=change.cheapest_that_fits,
        begin=change.begin_ns - begin_ns,
        end=change.end_ns - begin_ns,
        levels=np.array(change.timeline, np.int64),
    )


def _host(trace: Trace, host: Host) -> payload.HostOverview:
    times, levels = curve(trace)
    total = resident(levels)
    edges = np.unique(np.linspace(0, len(times), _HOST_SAMPLES + 1).astype(np.int64)).tolist()
    rows = np.array([low + total[low:high].argmax() for low, high in pairwise(edges)])
    changing = sorted(levels, key=lambda kind: -np.ptp(levels[kind]))[:_HOST_KINDS]
    return payload.HostOverview(
        time=relative(times[rows], trace.span()[0]),
        resident=total[rows],
        kinds={KIND_NAMES[kind]: levels[kind][rows] for kind in changing if levels[kind].any()},
        at_peak=host_division(host, _PEAK_ROWS),
        limit=host.limit_bytes,
    )


def _evenly(count: int, limit: int) -> slice:
    return slice(None, None, max(-(-count // limit), 1))


def _step_memory(trace: Trace, device: str) -> payload.StepMemoryColumns | None:
    rows = on_device(trace, trace.step_memory, device)
    if not len(rows) or not any(each.detail_from_ns or each.folded for each in trace.processes):
        return None
    rows = rows.take(rows.process == rows.process[rows.peak.argmax()])
    starts = np.arange(len(rows))[_evenly(len(rows), _MOST_MARKS)]
    peaks = np.maximum.reduceat(rows.peak, starts)
    return payload.StepMemoryColumns(rows.step[starts], rows.allocated[starts], peaks)


def _kernel_time(time: DeviceTime, busy: payload.Activity | None) -> payload.KernelTime:
    return payload.KernelTime(
        span=time.span_ns,
        compute=time.compute_ns,
        communication=time.communication_ns,
        exposed=time.exposed_communication_ns,
        copy=time.copy_ns,
        idle=time.idle_ns,
        kernels=payload.first_rows(time.by_kernel),
        operators=payload.first_rows(time.by_op),
        streams=payload.first_rows(time.by_stream),
        activity=busy,
    )


def activity(trace: Trace, device: str) -> payload.Activity | None:
    """How busy a device was over time."""
    kernels = on_device(trace, trace.kernels, device)
    if not len(kernels):
        return None
    begin, end = int(kernels.begin_ns.min()), int(kernels.end_ns.max())
    edges = np.linspace(0, max(end - begin, 1), _ACTIVITY_SPANS + 1)
    busy = {
        kind.name.lower(): _busy(kernels.take(kernels.kind == kind), begin, edges)
        for kind in KernelKind
        if (kernels.kind == kind).any()
    }
    start = trace.span()[0]
    return payload.Activity(begin - start, end - start, busy)


def _busy(kernels: Kernels, begin_ns: int, edges: Column) -> Column:
    times = np.concatenate([kernels.begin_ns, kernels.end_ns]) - begin_ns
    running = accumulate(times, np.repeat([1, -1], len(kernels)))
    so_far = np.append(0, np.cumsum(np.diff(running.times) * (running.levels[:-1] > 0)))
    share = np.diff(np.interp(edges, running.times, so_far)) / edges[1]
    return np.ceil(share * 100).clip(0, 100).astype(np.int64)  # up, so that short tasks show
