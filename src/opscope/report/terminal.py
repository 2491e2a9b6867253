"""The report on one screen: the verdict first, then the peak, then what to run next."""

from __future__ import annotations

import io
import shlex
import signal
from collections.abc import Iterator
from itertools import pairwise, zip_longest

from rich.console import Console, RenderableType
from rich.text import Text

from opscope.analysis.breakdown import NO_MODULE, UNKNOWN
from opscope.analysis.overview.bands import (
    host_division,
    peak_divisions,
)
from opscope.analysis.results import Device, DeviceTime, ExplainedGrowth, Report
from opscope.common.units import counted, format_bytes, format_duration
from opscope.log.settings import CHECK_RULES
from opscope.report.breakdown import render_division, render_lines
from opscope.report.console import columns, cut, open_console, print_sections, sparkline, text
from opscope.report.findings import (
    growth_details,
    incompleteness,
    kinds_not_analysed,
    render_finding,
)
from opscope.report.holders import holders_as_one, largest_holders
from opscope.report.ranks import render_ranks
from opscope.report.source import place_and_code, short_place
from opscope.report.step_time import render_step_time
from opscope.report.what_if import render_what_if

_ROWS = 4
_FINDINGS = 3
_NOTHING_RECORDED = "Nothing to report: no operator or tensor was recorded."


def print_report(
    report: Report,
    console: Console,
    full: bool = False,
    page: str | None = None,
    source: bool = True,
    what_if: bool = False,
) -> None:
    """`full` shows every finding and row, and the library lines inside the user's."""
    rows = None if full else _ROWS
    source_ns = report.source.begin_ns if source else None
    largest = max(report.devices.values(), key=lambda d: d.peak_allocated_bytes, default=None)
    if _is_empty(report):
        print_sections(console, [[*_heading(report, console.width), text(_NOTHING_RECORDED)]])
        return
    sections = [list(_heading(report, console.width)), list(_findings(report, full, source_ns))]
    if full and report.explained_growth:
        sections.append(list(_explained_growth(report.explained_growth, source_ns)))
    if report.ranks:
        sections.append([render_ranks(report, full, source_ns)])
    devices = sorted(report.devices.items(), key=lambda item: -item[1].peak_allocated_bytes)
    for name, device in devices[: None if full else 8]:
        if full or device is largest:
            sections.append(list(_peak(name, device, rows, console, source_ns)))
        else:
            sections[-1].append(_peak_heading(name, device))
    sections.append(list(render_what_if(report, what_if, full)))
    timed = list(report.device_time.items()) if report.source.duration_ns is not None else []
    sections += [
        list(_device_time(name, time, rows)) for name, time in timed[: None if full else 1]
    ]
    host = list(_host(report, full, console))
    timing = list(render_step_time(report, full, source_ns))
    sections += [host, timing] if len(host) > 1 else [host + timing]
    if full or report.source.format != "opscope":  # another profiler's file may hold little else
        sections.append(list(_operators(report, None if full else 3)))
    print_sections(console, sections)
    command = f"opscope report {shlex.quote(report.source.path)} --html report.html"
    step = f"open {page} in a browser" if page else command
    console.print(Text.assemble("\nNext: ", text(step, "bold")), soft_wrap=True)


def report_text(report: Report) -> str:
    stream = io.StringIO()
    print_report(report, open_console(stream))
    return stream.getvalue()


def _is_empty(report: Report) -> bool:
    tables = (report.devices, report.operators, report.device_time, report.ranks)
    return not (report.findings or report.suppressed or any(tables))


def _heading(report: Report, width: int) -> Iterator[RenderableType]:
    counts, source = report.counts, report.source
    amounts = {
        "process": len(report.processes) * (len(report.processes) > 1),
        "step": counts.steps,
        "operator": counts.ops,
        "allocation": counts.allocations,
        "kernel": counts.kernels,
    }
    facts = [counted(count, noun) for noun, count in amounts.items() if count]
    if source.duration_ns:
        facts.append(format_duration(source.duration_ns))
    if not source.complete:
        facts.append(incompleteness(report))
    elif not report.ranks and report.processes and (status := report.processes[0].exit_status):
        facts.append("interrupted" if status == -signal.SIGINT else f"exit status {status}")
    path, summary = text(source.path, "bold"), text(", ".join(facts))
    fits = path.cell_len + summary.cell_len + 2 <= width
    yield Text.assemble(path, "  " if fits else "\n", summary)
    for caveat in report.caveats:
        yield text(caveat, "yellow")


def _findings(report: Report, full: bool, source_ns: int | None) -> Iterator[RenderableType]:
    shown = report.findings[: None if full else _FINDINGS]
    for number, finding in enumerate(shown):
        # Advice is clear from its line and its fix, unless it is about what holds memory.
        brief = (
            not full and number > 0 and finding.severity == "advice" and not finding.bytes_per_step
        )
        yield render_finding(finding, source_ns, brief)
    if len(shown) < len(report.findings):
        yield text(f"and {len(report.findings) - len(shown)} more: add --full", "dim")
    if not shown:
        yield text(
            "No findings in what could be analysed." if report.not_analysed else "No findings."
        )
    if report.suppressed:
        yield text(f"{counted(report.suppressed, 'finding')} suppressed", "dim")
    for reason, kinds in kinds_not_analysed(report).items():
        if set(CHECK_RULES) <= set(kinds):
            kinds = [kind for kind in kinds if kind not in CHECK_RULES] + ["tensor corruption"]
        yield text(f"Not analysed: {', '.join(kinds)} ({reason})", "dim")


def _explained_growth(
    growth: list[ExplainedGrowth], source_ns: int | None
) -> Iterator[RenderableType]:
    yield text("Growth that is no leak", "bold")
    table = columns("rw")
    for each in growth:
        table.add_row(f"  {format_bytes(each.bytes)}", place_and_code(each.location, source_ns))
        table.add_row("", text(growth_details(each)))
    yield table


def _peak_heading(name: str, device: Device) -> Text:
    bound = "at least " if device.lower_bound else "about " if device.approximate else ""
    size = f"{bound}{format_bytes(device.peak_allocated_bytes)}"
    when = [
        device.capacity_bytes and f"of {format_bytes(device.capacity_bytes)}",
        device.peak_time_ns is not None and f"at {format_duration(device.peak_time_ns)}",
        device.peak_step is not None and f"in step {device.peak_step}",
        device.peak_op and f"during {device.peak_op}",
        (at := device.peak_location) and f"({short_place(at)})",
    ]
    details = "".join(f" {part}" for part in when if part)
    return Text.assemble(text(f"Peak on {name}: {size}", "bold"), text(details))


def _peak(
    name: str, device: Device, rows: int | None, console: Console, source_ns: int | None
) -> Iterator[RenderableType]:
    peak = device.peak_allocated_bytes
    yield _peak_heading(name, device)
    yield _curve(device.timeline, device.final_allocated_bytes, console)
    totals = {"reserved": device.peak_reserved_bytes, "driver total": device.peak_driver_bytes}
    if known := [f"{key} {format_bytes(size)}" for key, size in totals.items() if size]:
        yield text(f"At most: allocated {format_bytes(peak)}, {', '.join(known)}")
    if rows is None and device.step_ratios:
        ends = (f"{each.ratio:.0%} in step {each.step}" for each in device.step_ratios)
        yield text(
            f"A step's lowest level, against its highest: {' to '.join(dict.fromkeys(ends))}"
        )
    if not peak:
        return

    yield render_lines(device.by_line, rows, source_ns, holders=largest_holders(device))

    divisions = peak_divisions(holders_as_one(device) if rows else device, rows)
    del divisions["line"]
    if rows:
        for what, amounts in divisions.items():
            if any(each.label not in (UNKNOWN, NO_MODULE) for each in amounts):
                yield from render_division(f"By {what}: ", amounts, console.width)
        return
    for what, amounts in divisions.items():  # side by side, modules' long paths would look alike
        yield text("")
        cells = [(format_bytes(each.bytes), str(each.label)) for each in amounts]
        yield _side_by_side({f"By {what}": cells})


def _host(report: Report, full: bool, console: Console) -> Iterator[RenderableType]:
    """One line, unless host memory may be what is wrong."""
    if not (host := report.host):
        return
    where = f" on {host.name}" if host.name else ""
    heading = text(f"Host memory{where}: {format_bytes(host.peak_resident_bytes)} at most", "bold")
    if host.limit_bytes:
        used = f"used up to {format_bytes(host.peak_cgroup_bytes or 0)} of its"
        heading += Text(f" (the cgroup {used} {format_bytes(host.limit_bytes)})", "not bold")
    yield heading
    if full or any(f.device == "host" or f.kind == "crash" for f in report.findings):
        yield _curve(host.timeline, host.final_resident_bytes, console)
        yield from render_division("", host_division(host, None if full else _ROWS), console.width)


def _curve(levels: list[int], final_bytes: int, console: Console) -> Text:
    final = f"  {format_bytes(final_bytes)} at the end"
    width = console.width - len(final)
    if 0 < width < len(levels):
        edges = [len(levels) * column // width for column in range(width + 1)]
        levels = [max(levels[begin:end]) for begin, end in pairwise(edges)]
    return Text.assemble(text(sparkline(levels, console.encoding), "cyan"), final)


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
        on_host = all(name.startswith("cpu") for name in [*report.devices, *report.device_time])
        lists["Operators by time" if on_host else "Operators by host time (launch)"] = [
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
    parts = ", ".join(f"{key} {format_duration(ns)}" for key, ns in shares.items() if ns)
    yield Text.assemble(
        text(f"Time on {name}: {format_duration(time.span_ns)}", "bold"), f" ({parts})"
    )
    costs = {"By kernel": time.by_kernel, "By operator": time.by_op, "By stream": time.by_stream}
    yield _side_by_side(
        {
            title: [(format_duration(cost.time_ns), cost.name) for cost in items[:rows]]
            for title, items in costs.items()
            if items
        }
    )
