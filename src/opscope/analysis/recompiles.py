"""Functions that `torch.compile` keeps compiling."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from msgspec import Struct

from opscope.analysis.context import Context
from opscope.analysis.options import threshold
from opscope.analysis.results import Finding, one_per_cause, place, related
from opscope.common.paths import Owner, owner
from opscope.common.units import counted, format_bytes, format_duration
from opscope.log.notes.compiling import Compilation
from opscope.trace.model import Trace
from opscope.trace.notes import Logged, notes_of
from opscope.trace.sites import Frame, user_frame

KINDS = ("recompile",)

_TOO_MANY = 4  # times the threshold, even if they came to an end
_SETTLED = 3  # times the usual gap between two recompiles, without another
_FRAME = re.compile(r'File "(.+)", line (\d+), in ')
_COMMENTED_LINE = re.compile(r"# (\S+):(\d+) in ")
_REMEDIES = {  # by what torch says of the guard
    r"size mismatch|stride mismatch|\.size\(\)|\.shape\b": (
        "Pad the inputs to a few fixed shapes, or compile with `dynamic=True`."
    ),
    r"\blen\(": "Keep that container the same length, or use it outside the compiled function.",
    r"check_obj_id|check_type_id|BACKEND_MATCH|invalidated": (
        "Make that object, and call `torch.compile`, once and outside the loop."
    ),
    r"== -?\d": "Keep that number in a tensor, or use it outside the compiled function.",
    r"": "Keep that the same from call to call, or use it outside the compiled function.",
}


class Thresholds(Struct, frozen=True):
    recompile_min_count: Annotated[
        int, threshold("N", "the fewest recompiles for one guard that are reported", ge=1)
    ] = 4


def find(context: Context) -> list[Finding]:
    trace, least = context.trace, context.options.of(Thresholds).recompile_min_count
    by_guard: dict[object, list[Logged[Compilation]]] = defaultdict(list)
    latest: dict[object, list[Logged[Compilation]]] = {}  # the group of a function's last compile
    for note in notes_of(trace, Compilation):
        function = note.process, note.data.function
        if not note.data.backward:
            subject = re.sub(r"[\d.]+|'[^']*'$", "", _guard(note.data.reason))
            latest[function] = by_guard[function, subject] if note.data.reason else []
        latest.get(function, []).append(note)
    found = [_finding(trace, own) for own in by_guard.values() if _keeps_on(trace, own, least)]
    found.sort(key=lambda finding: -finding.evidence["recompiles"])
    return one_per_cause(found, lambda finding: finding.location)


def blind_spots(context: Context) -> dict[str, str]:
    if context.trace.is_recording:
        return {}
    return {"recompile": "only a recording made by opscope tells what was compiled"}


def _guard(reason: str) -> str:
    """torch puts the failed code's id before it, and its source line and hints after it."""
    return re.sub(r"^\S+: ", "", re.split(r"\n|  #| \(HINT: ", reason)[0]).strip()


def _keeps_on(trace: Trace, notes: Sequence[Logged[Compilation]], least: int) -> bool:
    """A few shapes or modes, each compiled once, are how `torch.compile` is meant to work."""
    times = [note.time_ns for note in notes if not note.data.backward]
    if any(note.data.gave_up for note in notes) or len(times) >= _TOO_MANY * least:
        return True
    if len(times) < least:
        return False
    # Allocations measure the program's progress, as a clock that also ran while compiling cannot.
    allocated_ns = trace.blocks.alloc_ns[trace.blocks.process == notes[0].process]
    since_first, since_last = ((allocated_ns > time).sum() for time in (times[0], times[-1]))
    return bool(since_last <= _SETTLED * (since_first - since_last) / max(len(times) - 1, 1))


def _finding(trace: Trace, notes: Sequence[Logged[Compilation]]) -> Finding:
    recompiles = [note for note in notes if not note.data.backward]
    last, function = recompiles[-1], Frame(*notes[0].data.function)
    guard, call = _guard(last.data.reason), trace.sites[last.site].location
    is_users = owner(function.file) != Owner.RUNTIME
    name = re.sub(r"^torch_dynamo_resume_in_(.*)_at_\d+$", r"\1", function.function)
    count = sum(not note.data.gave_up for note in recompiles)
    lost_ns = sum(note.data.duration_ns for note in notes)
    memory = _host_growth(trace, notes)
    message = (
        f"{f'`{name}`' if is_users else 'A module'} was compiled again {counted(count, 'time')}"
        f" because this guard failed: {guard}. That took {format_duration(lost_ns)}"
        f"{f' and {format_bytes(memory)} of host memory' if memory else ''}."
    )
    if last.data.gave_up:
        message += " torch then reached its limit, and runs the calls that fit no guard uncompiled."
    location = _guards_line(last.data.reason, function) or call
    return Finding(
        kind="recompile",
        severity="warning",
        message=message,
        rank=trace.processes[last.process].rank,
        location=place(location),
        related=related(("called", call if call != location else None)),
        bytes=memory,
        remedy=next(text for said, text in _REMEDIES.items() if re.search(said, guard)),
        time_ns=recompiles[0].time_ns,
        evidence={"recompiles": count},
    )


def _guards_line(reason: str, function: Frame) -> Frame | None:
    """Older releases give it only in a comment, with the start of the path cut off."""
    stack = [Frame(file, int(line)) for file, line in reversed(_FRAME.findall(reason))]
    comment = _COMMENTED_LINE.search(reason)
    if not stack and comment and function.file.endswith(comment[1]):
        stack = [Frame(function.file, int(comment[2]))]
    return user_frame(stack)


def _host_growth(trace: Trace, notes: Sequence[Logged[Compilation]]) -> int:
    samples = trace.host_memory
    samples = samples.take((samples.process == notes[0].process) & (samples.anonymous >= 0))
    if not len(samples):
        return 0
    spans = np.array([(note.time_ns - note.data.duration_ns, note.time_ns) for note in notes])
    return max(int(np.diff(np.interp(spans, samples.time_ns, samples.anonymous)).sum()), 0)
