"""What fills a peak, for a terminal: its lines, and its other divisions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from opscope.analysis.overview.bands import describe_shapes
from opscope.analysis.overview.payload import Amount
from opscope.analysis.results import LineBytes
from opscope.common.units import counted, format_bytes
from opscope.report.console import columns, cut, text
from opscope.report.source import library_place, short_place, source_line

_LIBRARY_LINES = 3
_LEAST_LINE = 0.02  # of the peak: the summary has no row for less
_DOMINANT_LINE = 0.25  # of the peak: such a line shows the library lines inside it
_LARGE_LINE = 0.1  # of the peak: such a line shows its shapes


def render_lines(
    lines: list[LineBytes],
    rows: int | None,
    source_ns: int | None,
    more: str = ": add --full",
    holders: Sequence[tuple[str, int]] = (),
) -> RenderableType:
    """No number of `rows` shows them all. `more` says how to see those that are left out."""
    peak, table, full = max(sum(line.bytes for line in lines), 1), columns("rrc"), rows is None
    least = 0 if full else _LEAST_LINE * peak
    shown = [line for line in lines[:rows] if line.bytes >= least] or lines[:rows]

    def add(size: int, label: Text, style: str = "") -> None:
        table.add_row(text(format_bytes(size), style), text(f"{size / peak:.0%}", "dim"), label)

    def with_code(label: str, line: LineBytes, style: str) -> Text:
        return cut("") + text(label, style) + text(f"  {source_line(line, source_ns)}")

    # Only the user's lines are aligned: a library's long paths would leave no room for their code.
    width = max((len(short_place(line)) for line in shown), default=0)
    for line in shown:
        add(line.bytes, with_code(short_place(line).ljust(width), line, "bold"))
        if describe_shapes(line) and (full or line.bytes >= _LARGE_LINE * peak):
            table.add_row("", "", cut(f"  {describe_shapes(line)}", "dim"))
        for label, size in () if full or line.file else holders:
            if size >= least:
                add(size, cut(f"  {label}"))
        if full or line.bytes >= _DOMINANT_LINE * peak:
            for part in line.inside[: None if full else _LIBRARY_LINES]:
                if part.bytes >= least:
                    label = f"{part.phase} in {library_place(part, full)}".lstrip()
                    add(part.bytes, with_code(f"  {label}", part, "dim"), "dim")
    rest = lines[len(shown) :]
    if (size := sum(line.bytes for line in rest)) and size >= least:
        add(size, text(f"{counted(len(rest), 'other line')}{more}", "dim"))
    return table


def render_division(title: str, amounts: list[Amount], width: int) -> Iterator[Text]:
    """It wraps between two amounts, and never inside one."""
    line = text(title, "bold")
    for number, amount in enumerate(amounts):
        item = text(
            f"{amount.label} {format_bytes(amount.bytes)}" + "," * (number + 1 < len(amounts)),
            "not bold",
        )
        if number and line.cell_len + 1 + item.cell_len > width:
            yield line
            line = text(" " * len(title))
        elif number:
            line += " "
        line += item
    yield line
