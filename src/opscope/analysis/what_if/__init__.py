"""What each change to a training job would save. Each is a replay, since the peak moves."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from itertools import combinations
from typing import Annotated

import numpy as np
from msgspec import Struct

from opscope.analysis.context import Context
from opscope.analysis.options import threshold
from opscope.analysis.results import Finding, WhatIf
from opscope.analysis.timeline import Timeline, equal_spans, replay
from opscope.analysis.what_if.changes import CHANGES, Change
from opscope.analysis.what_if.training import TICK, Training
from opscope.common.units import format_bytes
from opscope.trace.lookup import runs_backward
from opscope.trace.model import Process, is_time

_LEAST_SAVING = 0.05  # of the peak
_POINTS = 120
_BATCH_OPTION = re.compile(r"((?<!\S)(?:-b|--bs|\S*batch[-_]?size|--batch)[ =])\d+(?!\S)")


class Thresholds(Struct, frozen=True):
    budget: Annotated[int, threshold("SIZE", "name the cheapest changes that fit this", ge=0)] = 0


def what_if(context: Context, findings: Sequence[Finding]) -> list[WhatIf]:
    """For the fullest device, the lowest peak first. A fatal OOM is told which would make room."""
    trace, timelines = context.trace, context.timelines
    oom = next((f for f in findings if f.kind == "oom" and f.severity == "error"), None)
    device = max(timelines, key=lambda d: (d != "cpu", timelines[d].peak), default=None)
    device = oom.device if oom and oom.device in timelines else device
    if not device:
        return []
    failures = np.flatnonzero(trace.ooms.device == trace.strings.find(device))
    # No batch is small enough for a leak.
    leaks = any(finding.kind == "leak" for finding in findings)
    failed = int(failures[-1]) if oom and len(failures) and not leaks else None
    room = 0 if failed is None else timelines[device].peak  # that much did fit
    trains = failed is not None or runs_backward(trace)
    results = []
    if trains and (trace.blocks.category == trace.strings.find("activation")).any():
        job = Training(trace, device, timelines[device].peak_ns, failed)
        results = _try_changes(job, device, context.options.of(Thresholds).budget or room)
    if oom and failed is not None and trace.is_recording:
        _advise(oom, results, room, trace.processes[trace.ooms.process[failed]])
    return results


def _try_changes(job: Training, device: str, budget: int) -> list[WhatIf]:
    before = max(_replay(job, []).peak, 1)
    found = [(change, _replay(job, [change])) for each in CHANGES if (change := each(job))]
    # Of two that save about as much, the easier comes first.
    ranked = sorted(found, key=lambda pair: (round(pair[1].peak / before, 2), pair[0].trouble))
    results = [
        _result(job, device, [change], curve, before)
        for change, curve in ranked
        if curve.peak <= before * (1 - _LEAST_SAVING)
    ]
    changes = [change for change, _ in found]
    if 0 < budget < before and (chosen := _cheapest(job, changes, budget)):
        fitting = _result(job, device, chosen, _replay(job, chosen), before)
        results = [fitting, *(other for other in results if other.change != fitting.change)]
        fitting.cheapest_that_fits = True
    return results


def _replay(job: Training, changes: Sequence[Change]) -> Timeline:
    blocks = job.blocks
    for change in changes:
        blocks = change.apply(blocks)
    return replay(blocks.alloc_ns, np.maximum(blocks.free_ns, blocks.alloc_ns), blocks.size)


def _cheapest(job: Training, changes: Sequence[Change], budget: int) -> Sequence[Change]:
    if _replay(job, changes).peak > 2 * budget:
        return ()
    sets = [s for count in range(1, len(changes) + 1) for s in combinations(changes, count)]
    sets.sort(key=lambda chosen: (sum(change.trouble for change in chosen), len(chosen)))
    return next((chosen for chosen in sets if _replay(job, chosen).peak <= budget), ())


def _result(
    job: Training, device: str, changes: Sequence[Change], curve: Timeline, before: int
) -> WhatIf:
    times = job.times[is_time(job.times)]
    edges = equal_spans(times[0], times[-1] - 1, _POINTS)
    costs = [change.cost for change in changes if change.cost != "none"]
    return WhatIf(
        change="+".join(change.name for change in changes),
        device=device,
        peak_allocated_bytes=curve.peak,
        saved_bytes=before - curve.peak,
        cost="; ".join(costs) or "none",
        how=" ".join(change.how for change in changes),
        begin_ns=int(times[0]),
        end_ns=int(times[-1]),
        timeline=curve.highest(job.ticks(edges) - TICK // 2).tolist(),
    )


def _advise(oom: Finding, results: Sequence[WhatIf], room: int, process: Process) -> None:
    enough = [
        f"{result.change} ({format_bytes(result.peak_allocated_bytes)})"
        for result in results
        if result.peak_allocated_bytes <= room
    ]
    sentences = [oom.remedy or ""]
    if enough:
        sentences.append(f"Each of these would have made room so far: {', '.join(enough[:3])}.")
    sentences.append(f"For the largest size that fits: {_fit_command(process, oom, room)}")
    oom.remedy = " ".join(sentences).strip()


def _fit_command(process: Process, oom: Finding, room: int) -> str:
    """The program's command, with {} for its batch size if an option of that name shows it."""
    launched = (process.world_size or 1) > 1  # then the launcher's command is the one to give
    line = "COMMAND" if launched else shlex.join(["python", *process.command[1:]])
    line, found = _BATCH_OPTION.subn(r"\1{}", line, count=1)
    budget = f" --budget {room // 2**20}MiB" if oom.device == "cpu" and room >= 2**20 else ""
    return f"`opscope fit{budget} -- {line}`{'' if found else ', with {} where the size goes'}."
