"""Where a typical step's time goes, in the terminal."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from opscope.analysis.results import LineTime, Report, StepTime
from opscope.common.units import format_duration
from opscope.report.console import columns, cut, text
from opscope.report.source import short_place, source_line

_NOTABLE = 0.25  # of a step: the summary names the line of such a wait
_LEAST_PHASE = 0.05
_ACTIVITIES = {
    "data": "waiting for data",
    "collectives": "in collectives",
    "device_waits": "waiting for the device",
    "python": "in Python between operators",
    "operators": "in operators",
}


def render_step_time(report: Report, full: bool, source_ns: int | None) -> Iterator[RenderableType]:
    time = report.step_time
    if not time or not time.typical_ns:
        return
    rank = f" on the slowest rank ({time.rank})" if len(report.ranks) > 1 else ""
    clock = " of the host's time" if time.host_only else ""
    heading = f"A step{rank} takes {format_duration(time.typical_ns)}{clock}"
    yield text(heading, "bold") + text(f": {_main_wait(time) or _phases(time)}", "not bold")
    if not full:
        return
    shares = (f"{ns / time.typical_ns:.0%} {_ACTIVITIES[a]}" for a, ns in time.by_activity.items())
    yield text(", ".join(shares))
    table = columns("rrc")
    for each in time.by_line:
        code = source_line(each, source_ns)
        share = text(f"{each.time_ns / time.typical_ns:.0%}", "dim")
        table.add_row(format_duration(each.time_ns), share, cut(f"{_where(each)}  {code}"))
    yield table


def _where(line: LineTime) -> str:
    place = f"{_ACTIVITIES[line.activity]} at {short_place(line)}"
    if not line.after:
        return place
    if line.activity == "python":
        return f"in Python between {short_place(line.after)} and {short_place(line)}"
    return f"{place}, or in Python after {short_place(line.after)}"


def _main_wait(time: StepTime) -> str:
    notable = _NOTABLE * time.typical_ns
    for activity, time_ns in time.by_activity.items():
        if activity not in ("python", "operators") and time_ns >= notable:
            lines = (each for each in time.by_line if each.activity == activity and each.file)
            where = next(map(_where, lines), _ACTIVITIES[activity])
            return f"{time_ns / time.typical_ns:.0%} {where}"
    if time.by_phase.get("other", 0) >= notable:
        for each in time.by_line:
            if each.activity == "python" and each.file and each.time_ns >= notable:
                return f"{each.time_ns / time.typical_ns:.0%} {_where(each)}"
    return ""


def _phases(time: StepTime) -> str:
    shares = ((phase, time_ns / time.typical_ns) for phase, time_ns in time.by_phase.items())
    return ", ".join(f"{phase} {share:.0%}" for phase, share in shares if share >= _LEAST_PHASE)
