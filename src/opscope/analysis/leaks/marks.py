"""The explicit check: what is allocated between marks A and B must be free by C."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from opscope.analysis.context import Context
from opscope.analysis.leaks.history import Thresholds
from opscope.analysis.leaks.holders import Scans
from opscope.analysis.results import MAX_FINDING_BLOCKS, Finding, place, related
from opscope.common.units import format_bytes
from opscope.log.codes import Origin
from opscope.trace.columns import rows_by_group
from opscope.trace.model import Blocks, Trace
from opscope.trace.sites import Frame
from opscope.trace.table import Column


def _times(trace: Trace, process: int, names: tuple[str, ...]) -> list[int] | str:
    """Each is the next mark of its name, or the Nth for `NAME:N`. Text says what is missing."""
    own = trace.marks.take(trace.marks.process == process)
    times = [-1]
    for position in range(3):
        name, skipped = names[position % len(names)], 0
        stem, _, number = name.rpartition(":")
        if number.isdecimal() and stem and trace.strings.find(name) < 0:
            name, skipped = stem, int(number)
        named = np.sort(own.time_ns[own.name == trace.strings.find(name)])[min(skipped, len(own)) :]
        if not (named > times[-1]).any():
            return f"there is no mark {name!r}{' after the one before it' if position else ''}"
        times.append(int(named[named > times[-1]][0]))
    return times[1:]


def _checks(context: Context) -> list[list[int] | str]:
    names = context.options.of(Thresholds).leak_marks
    processes = range(len(context.trace.processes) if names else 0)
    return [_times(context.trace, process, names) for process in processes]


def problem(context: Context) -> str | None:
    checks = _checks(context)
    if checks and all(isinstance(check, str) for check in checks):
        return f"--leak-marks was not checked: {checks[0]}"
    return None


def survivors(context: Context, blocks: Blocks) -> Column:
    found = [np.zeros(0, np.int64)]
    for process, times in enumerate(_checks(context)):
        if not isinstance(times, str):
            made = (times[0] <= blocks.alloc_ns) & (blocks.alloc_ns <= times[1])
            own = (blocks.process == process) & (blocks.origin != Origin.INHERITED)
            found.append(np.flatnonzero(made & own & (blocks.free_ns > times[2])))
    return np.concatenate(found)


def find(context: Context) -> list[Finding]:
    from_driver = _find(context, context.trace.driver_blocks)
    for finding in from_driver:
        finding.message += ", outside the framework's pools"
        finding.remedy = "free it through the runtime, unless it is the runtime's own"
        finding.blocks = []  # it may only name rows of `Trace.blocks`
    found = _find(context, context.trace.blocks) + from_driver
    return sorted(found, key=lambda finding: -finding.bytes)


def _find(context: Context, blocks: Blocks) -> list[Finding]:
    """One finding for each line and device of each process."""
    trace, rows = context.trace, survivors(context, blocks)
    lines: dict[tuple[int, int, Frame | None], list[Column]] = defaultdict(list)
    keys = blocks.process[rows], blocks.device[rows], blocks.site[rows]
    for group in rows_by_group(*keys):
        process, device, site = (int(key[group[0]]) for key in keys)
        lines[process, device, trace.sites[site].location].append(rows[group])
    scans = {process: Scans(trace, process) for process in {key[0] for key in lines}}
    return [
        _finding(context, blocks, scans[process], np.concatenate(found), frame)
        for (process, _, frame), found in lines.items()
    ]


def _finding(
    context: Context, blocks: Blocks, scans: Scans, rows: Column, frame: Frame | None
) -> Finding:
    trace, names = context.trace, context.options.of(Thresholds).leak_marks
    first = rows[0]
    size = int(blocks.size[rows].sum())
    a, b, c = (names[position % len(names)] for position in range(3))
    scanned = scans.by_site.get(int(blocks.site[first]), [])
    rank = trace.processes[blocks.process[first]].rank
    return Finding(
        kind="leak",
        severity="warning",
        message=f"{format_bytes(size)} allocated between marks {a} and {b} is still live at {c}",
        rank=rank,
        ranks=[] if rank is None else [rank],
        location=place(frame),
        related=related(("freed later", trace.sites[blocks.free_site[first]].location)),
        holder=scanned[-1].holder.path if scanned else None,
        bytes=size,
        remedy=f"drop the last reference to it before mark {c}",
        device=trace.strings[blocks.device[first]],
        evidence={"blocks": len(rows)},
        blocks=rows[:MAX_FINDING_BLOCKS].tolist(),
    )
