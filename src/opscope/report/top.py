"""One frame of `opscope top`."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from opscope.analysis.status import JobStatus, Line, Memory, ProcessStatus
from opscope.common.units import format_bytes, format_duration
from opscope.report.console import columns, cut, sparkline, text
from opscope.report.findings import render_finding
from opscope.report.source import place_and_code

_LINES = 10
_FEWEST_LINES = 3
_OTHER_ROWS = 9  # headings and blank lines
_THREADS = 3
_FIGURES_WIDTH, _RESERVED_WIDTH = 68, 11  # the history has what these leave


def render_frame(
    path: str, job: JobStatus, now_ns: int, size: tuple[int, int | None], encoding: str
) -> RenderableType:
    """`size` is the width and the height to fit in. With no height, every process is shown."""
    width, height = size
    shown, lines = job.processes, _LINES
    if height:
        room = height - _OTHER_ROWS - len(job.caveats)
        room -= len(job.hang.related) + 4 if job.hang else 0
        shown = list(_fitting(job.processes, room - _FEWEST_LINES))
        lines = min(max(room - sum(map(_height, shown)), _FEWEST_LINES), _LINES)
    parts = [*_heading(path, job, now_ns), text("")]
    if not any(status.devices or status.activities for status in shown):
        return Group(*parts, text("Nothing has been allocated yet."))
    parts.append(_memory(shown, encoding, width))
    if hidden := len(job.processes) - len(shown):
        parts.append(text(f"and {hidden} more: --once lists them all", "dim"))
    begin_ns = min(status.process.begin_ns for status in job.processes)
    if job.lines:
        parts += [text(""), text("Top lines", "bold"), _lines(job, lines, begin_ns)]
    if any(status.activities for status in shown):
        parts += [text(""), text("Operator", "bold"), _activities(shown, now_ns, begin_ns)]
    return Group(*parts)


def _height(status: ProcessStatus) -> int:
    return len(status.devices) + bool(status.host) + len(status.activities[:_THREADS])


def _fitting(statuses: list[ProcessStatus], room: int) -> Iterator[ProcessStatus]:
    for number, status in enumerate(statuses):
        room -= _height(status)
        if room < 0 and number:
            return
        yield status


def _heading(path: str, job: JobStatus, now_ns: int) -> Iterator[RenderableType]:
    processes = [status.process for status in job.processes]
    states = [process.state for process in processes]
    begin_ns = min(process.begin_ns for process in processes)
    end_ns = max(process.end_ns for process in processes)
    if "running" in states:
        state = f"running for {format_duration(max(now_ns, end_ns) - begin_ns)}"
    else:
        ending = "died" if "died" in states else "finished"
        state = f"{ending} after {format_duration(end_ns - begin_ns)}"
    if len(states) + job.ended > 1:
        states += ["finished"] * job.ended
        counts = (f"{states.count(s)} {s}" for s in ("running", "died", "finished") if s in states)
        state += f"; processes: {', '.join(counts)}"
    yield Text.assemble(text(path, "bold"), text(f"  {state}"))
    if len(processes) > 1 and job.allocated:
        totals = (f"{name} {format_bytes(size)}" for name, size in job.allocated.items())
        yield cut(f"In use in all: {', '.join(totals)}")
    yield from (text(caveat, "yellow") for caveat in job.caveats)
    if job.hang:
        yield render_finding(job.hang, begin_ns)


def _name(status: ProcessStatus) -> Text:
    process = status.process
    name = f"pid {process.pid}" if process.rank is None else f"rank {process.rank}"
    return text(f"{name} died", "bold red") if process.state == "died" else text(name)


def _memory(statuses: list[ProcessStatus], encoding: str, width: int) -> RenderableType:
    reserves = any(m.reserved is not None for status in statuses for m in status.devices.values())
    sparks = max(width - _FIGURES_WIDTH - reserves * _RESERVED_WIDTH, 0)
    titles = ["Process", "Steps", "Device", "In use", "Reserved", "Recent peak", "Growth a step"]
    rows: list[list[Text]] = [[*(text(title, "dim") for title in titles), text("")]]
    for status in statuses:
        first = [_name(status), text(_steps(status))]
        memories = sorted(status.devices.items(), key=lambda item: item[0] == "cpu")
        for name, memory in memories + ([("host", status.host)] if status.host else []):
            history = cut(sparkline(memory.history[-sparks:], encoding), "cyan")
            rows.append([*first, text(name), *_figures(memory), history])
            first = [text(""), text("")]
    wanted = [True, True, True, True, reserves, True, True, sparks > 0]
    table = columns("".join(c for c, keep in zip("lrlrrrrc", wanted, strict=True) if keep))
    for row in rows:
        table.add_row(*(cell for cell, keep in zip(row, wanted, strict=True) if keep))
    return table


def _steps(status: ProcessStatus) -> str:
    if status.process.step_source == "loop":
        return "loop" if status.step is None else f"~{status.step:,}"
    return "-" if status.step is None else f"{status.step:,}"


def _figures(memory: Memory) -> list[Text]:
    return [
        text(format_bytes(memory.allocated), "bold"),
        text("" if memory.reserved is None else format_bytes(memory.reserved)),
        text(format_bytes(memory.recent_peak)),
        _growth(memory.rate, "/s") if memory.growth is None else _growth(memory.growth),
    ]


def _growth(size: int | None, suffix: str = "") -> Text:
    if size is None:
        return text("-", "dim")
    return text(f"{'+' * (size > 0)}{format_bytes(size)}{suffix}", "yellow" if size > 0 else "")


def _lines(job: JobStatus, count: int, begin_ns: int) -> RenderableType:
    # A line that grows matters long before it is among the largest.
    growing = sorted((line for line in job.lines if line.growth > 0), key=lambda x: -x.growth)
    chosen: list[Line] = growing[: count // 3]
    chosen += [line for line in job.lines[:count] if line not in chosen]
    table = columns("rrlc")
    for line in sorted(chosen[:count], key=lambda line: -line.bytes):
        table.add_row(
            text(format_bytes(line.bytes)),
            _growth(line.growth, " a step") if line.growth else text(""),
            text(line.device),
            place_and_code(line.place, begin_ns),
        )
    return table


def _activities(statuses: list[ProcessStatus], now_ns: int, begin_ns: int) -> RenderableType:
    table = columns("lccc")
    for status in statuses:
        for activity in status.activities[:_THREADS]:
            if status.process.state == "running":
                elapsed = format_duration(max(now_ns - activity.begin_ns, 0))
                when = f"for {elapsed}" if activity.in_flight else f"{elapsed} ago"
            else:
                when = "in flight" if activity.in_flight else "last"
            name = activity.name or "an allocation"
            table.add_row(
                _name(status),
                cut(f"{name} (backward)" if activity.backward else name),
                cut(when, "" if activity.in_flight else "dim"),
                place_and_code(activity.place, begin_ns),
            )
    return table
