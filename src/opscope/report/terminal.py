"""The report on one screen: the verdict first, then the peak, then what to run next."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest

from rich.console import Console, RenderableType
from rich.text import Text

from opscope._settings import CHECK_RULES
from opscope._units import format_bytes, format_duration
from opscope.analysis.breakdown import NO_SCOPE
from opscope.analysis.results import Device, DeviceTime, Report
from opscope.report.console import columns, cut, text
from opscope.report.findings import render_finding
from opscope.report.ranks import render_ranks
from opscope.report.source import short_place, source_line

_ROWS = 5
_FINDINGS = 3
_DOMINANT_LINE = 0.25  # of the peak: such a line shows the library lines inside it
_SPARKS = "▁▂▃▄▅▆▇█"


def print_report(
    report: Report, console: Console, full: bool = False, page: str | None = None
) -> None:
    """`full` shows every finding and row, and the library lines inside the user's."""
    rows = None if full else _ROWS
    largest = max(report.devices.values(), key=lambda d: d.peak_allocated_bytes, default=None)
    sections = [list(_heading(report)), list(_findings(report, full))]
    if report.ranks:
        sections.append([render_ranks(report, full)])
    devices = sorted(report.devices.items(), key=lambda item: -item[1].peak_allocated_bytes)
    for name, device in devices[: None if full else 8]:
        if full or device is largest:
            sections.append(list(_peak(report, name, device, rows, console.encoding)))
        else:
            sections[-1].append(_peak_heading(name, device))
    timed = list(report.device_time.items()) if report.source.duration_ns is not None else []
    sections += [
        list(_device_time(name, time, rows)) for name, time in timed[: None if full else 1]
    ]
    sections += [list(_operators(report, None if full else 3))]
    for number, section in enumerate(filter(None, sections)):
        if number:
            console.print()
        for part in section:
            console.print(part)
    command = f"opscope report {shlex.quote(report.source.path)} --html report.html"
    step = f"open {page} in a browser" if page else command
    console.print(Text.assemble("\nNext: ", text(step, "bold")), soft_wrap=True)


def _heading(report: Report) -> Iterator[RenderableType]:
    counts, source = report.counts, report.source
    amounts = {
        "process": len(report.processes) * (len(report.processes) > 1),
        "step": counts.steps,
        "operator": counts.ops,
        "allocation": counts.allocations,
        "kernel": counts.kernels,
    }
    facts = [_counted(count, noun) for noun, count in amounts.items() if count]
    if source.duration_ns:
        facts.append(format_duration(source.duration_ns))
    if not source.complete:
        # A dead rank's data loader lives on for some seconds.
        running = any(each.state == "running" for each in report.ranks or report.processes)
        facts.append("still running" if running else "incomplete")
    yield Text.assemble(text(source.path, "bold"), text(f"  {', '.join(facts)}"))
    for caveat in report.caveats:
        yield text(caveat, "yellow")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def _findings(report: Report, full: bool) -> Iterator[RenderableType]:
    shown = report.findings[: None if full else _FINDINGS]
    for number, finding in enumerate(shown):
        brief = not full and number > 0 and finding.severity == "advice"
        yield render_finding(finding, report.source.begin_ns, brief)
    if len(shown) < len(report.findings):
        yield text(f"and {len(report.findings) - len(shown)} more: add --full", "dim")
    if not shown:
        yield text(
            "No findings in what could be analysed." if report.not_analysed else "No findings."
        )
    if report.suppressed:
        yield text(f"{_counted(report.suppressed, 'finding')} suppressed", "dim")
    reasons = defaultdict(list)
    for kind, reason in report.not_analysed.items():
        reasons[reason].append(kind)
    for reason, kinds in reasons.items():
        if set(CHECK_RULES) <= set(kinds):
            kinds = [kind for kind in kinds if kind not in CHECK_RULES] + ["wrong results"]
        yield text(f"Not analysed: {', '.join(kinds)} ({reason})", "dim")


def _peak_heading(name: str, device: Device) -> Text:
    size = f"{'about ' * device.approximate}{format_bytes(device.peak_allocated_bytes)}"
    when = [
        device.peak_time_ns is not None and f"at {format_duration(device.peak_time_ns)}",
        device.peak_step is not None and f"in step {device.peak_step}",
        device.peak_op and f"during {device.peak_op}",
        (at := device.peak_location) and f"({short_place(at.file, at.line)})",
    ]
    details = "".join(f" {part}" for part in when if part)
    return Text.assemble(text(f"Peak on {name}: {size}", "bold"), text(details))


def sparkline(levels: list[int], encoding: str = "utf-8") -> str:
    sparks = _SPARKS if encoding.startswith("utf") else "_.-=+*%#"
    top = max(*levels, 1, 1)
    return "".join(sparks[max(level, 0) * (len(sparks) - 1) // top] for level in levels)


def _peak(
    report: Report, name: str, device: Device, rows: int | None, encoding: str
) -> Iterator[RenderableType]:
    peak = device.peak_allocated_bytes
    yield _peak_heading(name, device)
    final = format_bytes(device.final_allocated_bytes)
    yield Text.assemble(text(sparkline(device.timeline, encoding), "cyan"), f"  {final} at the end")
    totals = {"reserved": device.peak_reserved_bytes, "driver total": device.peak_driver_bytes}
    if known := [f"{key} {format_bytes(size)}" for key, size in totals.items() if size]:
        yield text(f"At most: allocated {format_bytes(peak)}, {', '.join(known)}")
    if not peak:
        return

    lines = columns("rrlc")
    for line in device.by_line[:rows]:
        opened = rows is None or line.bytes >= _DOMINANT_LINE * peak
        for part in (line, *line.inside[: rows and 3] * opened):
            place = short_place(part.file, part.line)
            lines.add_row(
                text(format_bytes(part.bytes), "" if part is line else "dim"),
                text(f"{part.bytes / peak:.0%}", "dim"),
                text(place, "bold") if part is line else text(f"  in {place[-48:]}", "dim"),
                cut(source_line(part.file, part.line, report.source.begin_ns)),
            )
    if rest := device.by_line[rows:] if rows else []:
        size = sum(line.bytes for line in rest)
        others = _counted(len(rest), "other line")
        lines.add_row(format_bytes(size), text(f"{size / peak:.0%}", "dim"), text(others, "dim"))
    yield lines

    divisions = {"category": device.by_category, "module": device.by_module}
    if set(device.by_scope) - {NO_SCOPE}:
        divisions["scope"] = device.by_scope
    yield text("")
    yield _side_by_side(
        {
            f"By {what}": [
                (format_bytes(size), key) for key, size in _fold(parts, rows and rows + 1)
            ]
            for what, parts in divisions.items()
        }
    )


def _fold(parts: dict[str, int], rows: int | None) -> list[tuple[str, int]]:
    items = list(parts.items())
    if not rows or len(items) <= rows:
        return items
    rest = items[rows - 1 :]
    return [*items[: rows - 1], (f"{len(rest)} others", sum(size for _, size in rest))]


def _side_by_side(lists: dict[str, list[tuple[str, str]]]) -> RenderableType:
    table = columns("rc" * len(lists))
    table.add_row(*(cell for title in lists for cell in ("", cut(title, "bold"))))
    for row in zip_longest(*lists.values(), fillvalue=("", "")):
        table.add_row(*(cell for amount, name in row for cell in (amount, cut(name))))
    return table


def _operators(report: Report, rows: int | None) -> Iterator[RenderableType]:
    if not report.operators:
        return
    lists = {}
    if report.source.duration_ns is not None:
        lists["Operators by time"] = [
            (format_duration(op.time_ns), f"{op.name} x{op.calls:,}")
            for op in report.operators[:rows]
        ]
    by_memory = sorted(report.operators, key=lambda op: -op.allocated_bytes)[:rows]
    if by_memory[0].allocated_bytes:
        lists["Operators by memory allocated"] = [
            (format_bytes(op.allocated_bytes), op.name) for op in by_memory if op.allocated_bytes
        ]
    if lists:
        yield _side_by_side(lists)


def _device_time(name: str, time: DeviceTime, rows: int | None) -> Iterator[RenderableType]:
    shares = {
        "compute": time.compute_ns,
        "communication": time.communication_ns,
        "copies": time.copy_ns,
        "idle": time.idle_ns,
    }
    listed = ", ".join(f"{key} {format_duration(ns)}" for key, ns in shares.items() if ns)
    yield Text.assemble(
        text(f"Time on {name}: {format_duration(time.span_ns)}", "bold"), f" ({listed})"
    )
    costs = {"By kernel": time.by_kernel, "By operator": time.by_op, "By stream": time.by_stream}
    yield _side_by_side(
        {
            title: [(format_duration(cost.time_ns), cost.name) for cost in items[:rows]]
            for title, items in costs.items()
            if items
        }
    )
