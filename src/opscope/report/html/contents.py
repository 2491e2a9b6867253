"""What a page holds of one trace: its devices, steps, marks and tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opscope.analysis.breakdown import NO_MODULE, UNKNOWN
from opscope.analysis.overview.activity import activity
from opscope.analysis.results import Device, DeviceTime, Report
from opscope.analysis.steps import main_steps
from opscope.report.html.catalogue import Catalogue
from opscope.report.html.memory import memory_data, relative
from opscope.report.html.packing import Steps, first_rows, pack
from opscope.report.html.verdict import line_data
from opscope.trace.model import Trace

MOST_BLOCKS = 120_000  # listed one by one in a page, over all its ranks and devices
_FEWEST_BLOCKS = 2000
_MOST_STEPS = 20_000
_MOST_MARKS = 2000
_PEAK_PARTS = 6


def pack_trace(
    trace: Trace, report: Report, highlights: Sequence[Sequence[int]], limit: int = MOST_BLOCKS
) -> str:
    """`highlights` has the rows of `trace.blocks` for each finding that the page shows."""
    begin = trace.span()[0]
    catalogue = Catalogue(trace, begin)
    counts = np.bincount(trace.blocks.device, minlength=len(trace.strings))
    devices = []
    for name in _device_names(report):
        peak, time = report.devices.get(name), report.device_time.get(name)
        row = trace.strings.find(name)
        share = max(limit * int(counts[row]) // max(len(trace.blocks), 1), _FEWEST_BLOCKS)
        known = peak is not None and row >= 0
        devices.append(
            {
                "name": name,
                "peak": _peak(peak, begin) if peak else None,
                "memory": memory_data(trace, name, catalogue, highlights, share) if known else None,
                "stepMemory": _step_memory(trace, name),
                "time": _device_time(trace, name, time, begin) if time else None,
            }
        )
    marks = trace.marks.take(_evenly(len(trace.marks), _MOST_MARKS))
    return pack(
        {
            "timed": trace.timed,
            "hasUses": "accesses" in trace.features,
            "devices": devices,
            "steps": _steps(trace, begin),
            "marks": {
                "time": relative(marks.time_ns, begin),
                "name": catalogue.strings(marks.name),
                "leftOut": len(trace.marks) - len(marks),
            },
            "operators": first_rows(report.operators),
            **catalogue.data(),
        }
    )


def _device_names(report: Report) -> list[str]:
    """Those that ran kernels come first, and then the fullest."""
    peaks = {name: device.peak_allocated_bytes for name, device in report.devices.items()}
    names = dict.fromkeys([*peaks, *report.device_time])
    return sorted(names, key=lambda name: (name not in report.device_time, -peaks.get(name, 0)))


def _peak(device: Device, begin_ns: int) -> dict[str, Any]:
    return {
        "allocated": device.peak_allocated_bytes,
        "reserved": device.peak_reserved_bytes,
        "driver": device.peak_driver_bytes,
        "final": device.final_allocated_bytes,
        "approximate": device.approximate,
        "time": device.peak_time_ns,
        "step": device.peak_step,
        "op": device.peak_op,
        "lines": [
            line_data(line.file, line.line, begin_ns) | {"bytes": line.bytes}
            for line in device.by_line[:_PEAK_PARTS]
        ],
        "categories": _largest(device.by_category, UNKNOWN),
        "modules": _largest(device.by_module, NO_MODULE),
    }


def _largest(parts: dict[str, int], unknown: str) -> list[tuple[str, int]]:
    return [part for part in parts.items() if part[0] != unknown][:_PEAK_PARTS]


def _device_time(trace: Trace, device: str, time: DeviceTime, begin_ns: int) -> dict[str, Any]:
    busy = activity(trace, device)
    return {
        "span": time.span_ns,
        "compute": time.compute_ns,
        "communication": time.communication_ns,
        "exposed": time.exposed_communication_ns,
        "copy": time.copy_ns,
        "idle": time.idle_ns,
        "kernels": first_rows(time.by_kernel),
        "operators": first_rows(time.by_op),
        "streams": first_rows(time.by_stream),
        "activity": busy
        and {"begin": busy.begin_ns - begin_ns, "end": busy.end_ns - begin_ns, "busy": busy.busy},
    }


def _evenly(count: int, limit: int) -> slice:
    return slice(None, None, max(-(-count // limit), 1))


def _steps(trace: Trace, begin_ns: int) -> dict[str, Any]:
    every = main_steps(trace)
    steps = every.take(_evenly(len(every), _MOST_STEPS))
    return {
        "begin": Steps(relative(steps.begin_ns, begin_ns)),
        "end": Steps(relative(steps.end_ns, begin_ns)),
        "number": Steps(steps.number),
        "leftOut": len(every) - len(steps),
    }


def _step_memory(trace: Trace, device: str) -> dict[str, Any] | None:
    """The whole run by step, where the timeline has only its last part."""
    rows = trace.step_memory.take(trace.step_memory.device == trace.strings.find(device))
    if not len(rows) or not any(process.detail_from_ns for process in trace.processes):
        return None
    rows = rows.take(rows.process == rows.process[rows.peak.argmax()])
    starts = np.arange(len(rows))[_evenly(len(rows), _MOST_MARKS)]
    return {
        "step": rows.step[starts],
        "allocated": rows.allocated[starts],
        "peak": np.maximum.reduceat(rows.peak, starts),
    }
