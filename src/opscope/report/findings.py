"""The verdict as text, for the terminal and the page alike."""

from __future__ import annotations

from collections import defaultdict

from rich.console import Group, RenderableType
from rich.text import Text

from opscope.analysis.ranks import describe_ranks
from opscope.analysis.results import ExplainedGrowth, Finding, LineBytes, Place, Report
from opscope.common.units import format_bytes
from opscope.report.console import columns, cut, text
from opscope.report.source import Located, place_and_code, short_place, source_line

_STYLES = {"error": "bold red", "warning": "bold yellow", "advice": "bold cyan"}


def render_finding(finding: Finding, source_ns: int | None, brief: bool = False) -> RenderableType:
    heading = Text.assemble(
        text(f"{finding.severity}: {finding.kind}", _STYLES[finding.severity]),
        text(f" on {describe_ranks(finding.ranks)}" if finding.ranks else ""),
        "  ",
        text(finding.message),
    )
    table = columns("lw")

    def add_place(label: str, at: Located, style: str) -> None:
        table.add_row(text(f"  {label}", "dim"), place_and_code(at, source_ns, style))

    if finding.location and finding.kind != "hang":  # whose lines each come with their ranks
        add_place("at", finding.location, "bold")
    if not brief:
        for other in finding.related:
            if other.role != "allocated" or Place(other.file, other.line) != finding.location:
                add_place(other.role, other, "")
    details = [] if brief else [("held by", finding.holder), *evidence_rows(finding)]
    for label, value in [*details, ("fix", finding.remedy)]:
        if value:
            table.add_row(text(f"  {label}", "dim"), text(value))
    return Group(heading, table)


def line_table(lines: list[LineBytes], source_ns: int | None, sign: str = "") -> RenderableType:
    table = columns("rlc")
    for line in lines:
        table.add_row(
            f"  {sign}{format_bytes(line.bytes)}",
            text(short_place(line), "bold"),
            cut(source_line(line, source_ns)),
        )
    return table


def evidence_rows(finding: Finding) -> list[tuple[str, str]]:
    rows = [
        (key.replace("_", " "), format_bytes(value) if _is_size(key, value) else _plain(value))
        for key, value in finding.evidence.items()
        if value not in (None, "", [], {})
    ]
    # A size that the message gives need not be given twice.
    return [row for row in rows if not (row[0] == "live bytes" and row[1] in finding.message)]


def _is_size(key: str, value: object) -> bool:
    return isinstance(value, int) and "bytes" in key


def _plain(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_plain(item)}" for key, item in value.items())
    if isinstance(value, list) and not all(isinstance(item, (int, float)) for item in value):
        return "; ".join(map(_plain, value))
    return str(value)


def growth_details(growth: ExplainedGrowth) -> str:
    details = [
        growth.bytes_per_step and f"{format_bytes(growth.bytes_per_step)} a step",
        growth.rank is not None and f"on rank {growth.rank}",
        growth.holder and f"held by {growth.holder}",
    ]
    known = ", ".join(detail for detail in details if isinstance(detail, str) and detail)
    return f"{growth.reason} ({known})" if known else growth.reason


def kinds_not_analysed(report: Report) -> dict[str, list[str]]:
    """For each reason, the kinds of finding that could not be looked for."""
    kinds = defaultdict(list)
    for kind, reason in report.not_analysed.items():
        kinds[reason].append(kind)
    return kinds


def incompleteness(report: Report) -> str:
    if report.source.complete:
        return ""
    # Ranks decide where there are any: a dead rank's data loader lives on for some seconds.
    running = any(each.state == "running" for each in report.ranks or report.processes)
    return "still running" if running else "incomplete"
