"""Findings as text."""

from __future__ import annotations

from rich.console import Group, RenderableType
from rich.text import Text

from opscope._units import format_bytes
from opscope.analysis.ranks.wording import describe_ranks
from opscope.analysis.results import Finding, Place
from opscope.report.console import columns, cut, text
from opscope.report.source import short_place, source_line

_STYLES = {"error": "bold red", "warning": "bold yellow", "advice": "bold cyan"}


def render_finding(finding: Finding, begin_ns: int, brief: bool = False) -> RenderableType:
    heading = Text.assemble(
        text(f"{finding.severity}: {finding.kind}", _STYLES[finding.severity]),
        text(f" on {describe_ranks(finding.ranks)}" if finding.ranks else ""),
        "  ",
        text(finding.message),
    )
    table = columns("lw")

    def add_place(label: str, file: str, line: int, style: str) -> None:
        code = source_line(file, line, begin_ns)
        place = cut(short_place(file, line), style).append_text(text(f"  {code}", "dim"))
        table.add_row(text(f"  {label}", "dim"), place)

    if finding.location:
        add_place("at", finding.location.file, finding.location.line, "bold")
    if not brief:
        for other in finding.related:
            if other.role != "allocated" or Place(other.file, other.line) != finding.location:
                add_place(other.role, other.file, other.line, "")
    details = [] if brief else [("held by", finding.holder), *_evidence_rows(finding)]
    for label, value in [*details, ("fix", finding.remedy)]:
        if value:
            table.add_row(text(f"  {label}", "dim"), text(value))
    return Group(heading, table)


def _evidence_rows(finding: Finding) -> list[tuple[str, str]]:
    rows = [
        (key.replace("_", " "), format_bytes(value) if _is_size(key, value) else plain(value))
        for key, value in finding.evidence.items()
        if value not in (None, "", [], {})
    ]
    # A size that the message gives need not be given twice.
    return [row for row in rows if not (row[0] == "live bytes" and row[1] in finding.message)]


def _is_size(key: str, value: object) -> bool:
    return isinstance(value, int) and "bytes" in key


def plain(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {plain(item)}" for key, item in value.items())
    if isinstance(value, list) and not all(isinstance(item, (int, float)) for item in value):
        return "; ".join(map(plain, value))
    return str(value)
