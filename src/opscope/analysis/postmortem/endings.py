"""How a process ended, and what was live then."""

from __future__ import annotations

import signal
from typing import NamedTuple

import numpy as np

from opscope.analysis.breakdown import UNKNOWN, breakdown
from opscope.analysis.results import MAX_FINDING_BLOCKS, Finding, Related
from opscope.analysis.timeline import reported
from opscope.common.units import format_bytes
from opscope.log.codes import Origin
from opscope.log.notes.program import Uncaught
from opscope.trace.model import Trace
from opscope.trace.notes import notes_of
from opscope.trace.sites import Frame, user_frame

_SHOWN = 3


class Raised(NamedTuple):
    """The exception that ended a process's recorded code."""

    type: str
    message: str
    location: Frame | None
    time_ns: int


def raised(trace: Trace, process: int) -> Raised | None:
    notes = notes_of(trace, Uncaught, process)
    if not notes:
        return None
    error = notes[-1].data
    stack = [Frame(file, line) for file, line, _ in error.stack]
    return Raised(error.type, error.message, user_frame(stack), notes[-1].time_ns)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


class Live(NamedTuple):
    size: int
    largest_category: str


def add_live(finding: Finding, trace: Trace, process: int, time_ns: int) -> Live:
    """Add what the process held on the finding's device, or else on its fullest one."""
    blocks = trace.blocks
    live = (blocks.alloc_ns <= time_ns) & (time_ns < blocks.free_ns) & (blocks.process == process)
    rows = np.flatnonzero(live & (blocks.origin != Origin.INHERITED))
    if finding.device is None and len(rows):
        finding.device = trace.strings[np.bincount(blocks.device[rows], blocks.size[rows]).argmax()]
    rows = rows[blocks.device[rows] == trace.strings.find(finding.device)]
    size = known = int(blocks.size[rows].sum())
    if len(trace.processes) < 2 and (total := reported(trace, finding.device or "", "allocated")):
        size = max(size, int(total.at(time_ns)))

    parts = breakdown(trace, rows, size - known)
    lines = [line for line in parts.by_line if line.file][:_SHOWN]
    finding.related = [
        *finding.related,
        *(Related(f"holds {format_bytes(line.bytes)}", line.file, line.line) for line in lines),
    ]
    finding.evidence = {**finding.evidence, "live_bytes": size}
    if set(parts.by_category) - {UNKNOWN}:
        shares = (f"{name} {format_bytes(part)}" for name, part in parts.by_category.items())
        finding.evidence["live"] = ", ".join(shares)
    finding.blocks = rows[np.argsort(-blocks.size[rows])][:MAX_FINDING_BLOCKS].tolist()
    return Live(size, next(iter(parts.by_category), UNKNOWN))
