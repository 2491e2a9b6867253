"""A rare step that needs far more memory than those around it, because its input is larger."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Struct

from opscope.analysis.context import Context
from opscope.analysis.detail import steps_in_detail
from opscope.analysis.options import threshold
from opscope.analysis.results import MAX_FINDING_BLOCKS, Finding, place, related
from opscope.analysis.steps import main_steps
from opscope.analysis.timeline import envelope, live_blocks
from opscope.common.units import format_bytes
from opscope.trace.columns import group_ids, repeats, runs
from opscope.trace.lookup import at_rows, on_device
from opscope.trace.model import Steps, Trace
from opscope.trace.sites import Frame
from opscope.trace.table import Column

KINDS = ("spike",)

_FEWEST_STEPS, _NEARBY_STEPS = 4, 12  # to compare with
_RARE = 0.2  # of all steps: where more are as high, the job simply varies
_LEAST_BYTES = 2**20
_LARGER = 1.2  # an input against the typical one, and a failed step's need against the typical peak
_REMEDY = (
    "Cap the input's size: truncate or split the longest samples, or build batches by their total"
    " size and not by their count."
)


class Thresholds(Struct, frozen=True):
    spike_ratio: Annotated[
        float, threshold("N", "how many times the typical step's peak makes a spike", gt=1)
    ] = 1.5


class _Input(NamedTuple):
    size: str  # its shape, or else its bytes
    typical_size: str
    made_at: Frame | None
    used_at: Frame | None


@dataclass
class _Spike:
    step: int
    typical_peak: int
    other_peak: int  # the highest of the steps that are no spike
    alike: int  # how many other steps are about as high
    input: _Input
    blocks: Column

    def describe_input(self) -> str:
        return f"Its input is {self.input.size}, where {self.input.typical_size} is typical."


def find(context: Context) -> list[Finding]:
    findings = []
    ratio = context.options.of(Thresholds).spike_ratio
    for device, timeline in context.timelines.items():
        peak, ooms = timeline.peak, context.trace.ooms
        if context.trace.strings.find(device) in ooms.device:  # the OOM's own finding tells of it
            continue
        spike = _spike_at(context, device, timeline.peak_ns, peak, ratio)
        if not spike or peak - spike.other_peak < _LEAST_BYTES:
            continue
        finding = Finding(
            kind="spike",
            severity="advice",
            message=f"Step {spike.step} peaks at {format_bytes(peak)}, and the typical step at"
            f" {format_bytes(spike.typical_peak)}. {spike.describe_input()}",
            location=place(spike.input.made_at or spike.input.used_at),
            related=related(("first used", spike.input.used_at)),
            bytes=peak - spike.other_peak,
            remedy=_REMEDY,
            device=device,
            time_ns=timeline.peak_ns,
            evidence={"steps_like_it": spike.alike} if spike.alike else {},
            blocks=spike.blocks[:MAX_FINDING_BLOCKS].tolist(),
        )
        findings.append(finding)
    return findings


def blind_spots(context: Context) -> dict[str, str]:
    if context.trace.has_allocations:
        return {}
    return dict.fromkeys(KINDS, "no allocations were recorded")


def add_to_oom(context: Context, finding: Finding) -> None:
    """Say so if the request that ended the job came in a step with an unusual input."""
    trace, device = context.trace, finding.device or ""
    failures = on_device(trace, trace.ooms, device).time_ns
    if finding.severity != "error" or not len(failures):
        return
    time_ns = int(failures.max())
    needed = int(context.timelines[device].at(time_ns)) + finding.bytes
    if spike := _spike_at(context, device, time_ns, needed, _LARGER):
        finding.message += (
            f" Step {spike.step} is unlike the others, whose typical peak is"
            f" {format_bytes(spike.typical_peak)}. {spike.describe_input()}"
        )
        where = related(("input", spike.input.made_at or spike.input.used_at))
        finding.related = where + finding.related
        finding.remedy = f"{_REMEDY} {finding.remedy}"


def _spike_at(
    context: Context, device: str, time_ns: int, level: int, ratio: float
) -> _Spike | None:
    trace, timeline = context.trace, context.timelines[device]
    steps = main_steps(trace)
    row = int(np.searchsorted(steps.end_ns, time_ns, "right"))
    if len(steps) <= _FEWEST_STEPS or row == 0:  # the first step also sets things up
        return None
    if row < len(steps):
        number, begin_ns = int(steps.number[row]), int(steps.begin_ns[row])
    else:  # the job ended in it
        number, begin_ns = int(steps.number[-1]) + 1, int(steps.end_ns[-1])
    process = int(steps.process[0])
    others = steps.take((steps.number != number) & (np.arange(len(steps)) > 0))
    peaks = envelope(trace, device, timeline).highest_in(others)
    # The nearest steps are the ones to compare with, or steady growth would look like a spike.
    whole = steps_in_detail(others, [trace.processes[process]])
    nearest = np.flatnonzero(whole)[np.argsort(abs(others.number[whole] - number), kind="stable")]
    if len(nearest) < _FEWEST_STEPS:
        return None
    typical = int(np.median(peaks[nearest[:_NEARBY_STEPS]]))
    is_high = peaks > (typical + level) / 2
    if level < ratio * typical or is_high.mean() > _RARE:
        return None
    ordinary = others.take(np.sort(nearest[~is_high[nearest]][:_NEARBY_STEPS]))

    # A step that evaluates or saves is high because it runs other code, which is no spike.
    blocks, live = trace.blocks, live_blocks(trace, device, time_ns)
    new = live[blocks.alloc_ns[live] >= begin_ns]
    usual_sites = np.unique(blocks.site[ordinary.rows_at(blocks.alloc_ns) >= 0])
    if blocks.size[new[~np.isin(blocks.site[new], usual_sites)]].sum() > (level - typical) / 2:
        return None
    odd = Steps(*np.array([[begin_ns], [time_ns + 1], [number], [process]]))
    compared = Steps.concatenate([ordinary, odd])
    compared = compared.take(np.argsort(compared.begin_ns))
    odd_row = int(np.flatnonzero(compared.number == number)[0])
    find_input = _larger_operand if len(trace.accesses) else _larger_block
    if not (larger := find_input(trace, compared, odd_row)):
        return None
    largest = new[np.argsort(-blocks.size[new])]
    return _Spike(number, typical, int(peaks[~is_high].max()), int(is_high.sum()), larger, largest)


def _larger_operand(trace: Trace, steps: Steps, odd_row: int) -> _Input | None:
    """The first tensor of the odd step that is larger than at the same place in the other steps.

    One that a module is given comes before those that the batch was put together from.
    """
    ops, accesses = trace.ops, trace.accesses
    step_of_op = np.where(ops.process == steps.process[0], steps.rows_at(ops.begin_ns), -1)
    rows = np.flatnonzero(at_rows(step_of_op, accesses.op, -1) >= 0)
    op, layout = accesses.op[rows], accesses.layout[rows]
    position = np.arange(len(rows)) - np.searchsorted(op, op)
    keys = group_ids(ops.site[op], ops.name[op], position)
    elements = np.array([math.prod(each.shape) for each in trace.layouts], float)[layout]
    pairs = _larger_than_usual(keys, step_of_op[op], elements, odd_row)
    if not pairs:
        return None
    sites = {odd: trace.sites[ops.site[op[odd]]] for odd in pairs}
    odd = min(pairs, key=lambda odd: (not sites[odd].module, ops.begin_ns[op[odd]], odd))
    size, typical = (trace.layouts[layout[row]].describe() for row in (odd, pairs[odd]))
    block = accesses.block[rows[odd]]
    is_new = block >= 0 and trace.blocks.alloc_ns[block] >= steps.begin_ns[odd_row]
    made_at = trace.sites[trace.blocks.site[block]].location if is_new else None
    return _Input(size, typical, made_at, sites[odd].location)


def _larger_block(trace: Trace, steps: Steps, odd_row: int) -> _Input | None:
    """Without operators there are no shapes, so the first larger allocation stands in."""
    step = steps.rows_at(trace.blocks.alloc_ns)
    chosen = (step >= 0) & (trace.blocks.process == steps.process[0])
    blocks = trace.blocks.take(chosen)
    pairs = _larger_than_usual(blocks.site, step[chosen], blocks.size, odd_row)
    if not pairs:
        return None
    odd = min(pairs, key=blocks.alloc_ns.__getitem__)
    size, typical = (format_bytes(blocks.size[row]) for row in (odd, pairs[odd]))
    return _Input(size, typical, trace.sites[blocks.site[odd]].location, None)


def _larger_than_usual(keys: Column, step: Column, sizes: Column, odd_row: int) -> dict[int, int]:
    """For each key at which the odd step's largest item outgrows every other step's: that item,
    and the median of the other steps' largest."""
    order = np.lexsort((-sizes, step, keys))
    largest = order[~repeats(order, keys, step)]
    pairs = {}
    for run in runs(keys[largest]):
        items = largest[run]
        odd, usual = items[step[items] == odd_row], items[step[items] != odd_row]
        if len(odd) and len(usual) >= _FEWEST_STEPS - 1:
            median = usual[np.argsort(sizes[usual])[len(usual) // 2]]
            if sizes[odd[0]] > max(sizes[usual].max(), _LARGER * sizes[median]):
                pairs[int(odd[0])] = int(median)
    return pairs
