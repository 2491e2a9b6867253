"""What filled a device's memory at its peak, and when that was."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from opscope.analysis.breakdown import breakdown_at
from opscope.analysis.detail import steps_in_detail
from opscope.analysis.outline import Outline
from opscope.analysis.results import Device, StepRatio, place
from opscope.analysis.steps import main_steps
from opscope.analysis.timeline import Timeline, counted_blocks, envelope, reported, reserved
from opscope.log.codes import Origin
from opscope.trace.hosts import hardware_of
from opscope.trace.lookup import op_name, step_at
from opscope.trace.model import Hardware, Steps, Trace

_SLICE = 1 << 16


def explain_peak(trace: Trace, device: str, timeline: Timeline) -> Device:
    begin, end = trace.span()
    peak, peak_ns = timeline.peak, timeline.peak_ns
    parts = breakdown_at(trace, device, peak_ns, peak)
    blocks, counted = trace.blocks, counted_blocks(trace, device)
    reserved_curve, driver_curve = reserved(trace, device), reported(trace, device, "driver")
    shown = max([begin, *(process.detail_from_ns for process in trace.processes)])
    outline = Outline(min(shown, max(peak_ns, begin)), end)
    if len(trace.folded_levels):  # a long run is busy throughout
        outline.add(envelope(trace, device, timeline), outline.edges)
    else:
        outline.add(timeline, timeline.times)
    result = Device(
        peak_allocated_bytes=peak,
        peak_reserved_bytes=reserved_curve.peak if reserved_curve else None,
        peak_driver_bytes=driver_curve.peak if driver_curve else None,
        capacity_bytes=hardware_of(trace).get(device, Hardware()).capacity,
        final_allocated_bytes=int(timeline.at(end)),
        peak_time_ns=max(peak_ns - begin, 0) if trace.timed else None,
        approximate=bool((counted & (blocks.origin == Origin.OBSERVED)).any()),
        by_category=parts.by_category,
        by_module=parts.by_module,
        by_scope=parts.by_scope,
        by_phase=parts.by_phase,
        by_line=parts.by_line,
        timeline=outline.points(),
        step_ratios=step_ratios(trace, timeline),
    )
    process = 0
    last = np.flatnonzero(counted & (blocks.alloc_ns == peak_ns))
    if len(last) and peak_ns >= 0:
        process, op = blocks.process[last[0]], blocks.op[last[0]]
        result.peak_location = place(trace.sites[blocks.site[last[0]]].location)
        result.peak_op = op_name(trace, op)
    result.peak_step = step_at(trace, peak_ns, process)
    return result


def step_ratios(trace: Trace, timeline: Timeline) -> list[StepRatio]:
    """The steps whose lowest level is the least and the greatest share of their highest.

    A leak drives that share up, step after step. The first step is a warm-up, and is left out.
    """
    steps = main_steps(trace)
    steps = steps.take(steps_in_detail(steps, trace.processes) & (np.arange(len(steps)) > 0))
    parts = (steps.take(slice(at, at + _SLICE)) for at in range(0, len(steps), _SLICE))
    found = [each for part in parts for each in _extremes(part, timeline)]
    return [pick(found, key=lambda each: each.ratio) for pick in (min, max) if found]


def _extremes(steps: Steps, timeline: Timeline) -> Iterator[StepRatio]:
    lows, highs = timeline.lowest_in(steps), timeline.highest_in(steps)
    rows = np.flatnonzero(highs > 0)
    ratios = lows[rows] / highs[rows]
    for row in rows[[ratios.argmin(), ratios.argmax()]] if len(rows) else ():
        low, high = int(lows[row]), int(highs[row])
        yield StepRatio(int(steps.number[row]), low, high, low / high)
