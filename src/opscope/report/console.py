"""The terminal, set up so that text from a program or a file is only ever text."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from opscope.common.text import printable

_WIDTH_WHEN_PIPED = 120


def open_console(stream: TextIO | None = None) -> Console:
    stream = stream or sys.stdout
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")
    width = None if stream.isatty() else _WIDTH_WHEN_PIPED
    return Console(
        file=stream,
        width=width,
        markup=False,
        emoji=False,
        highlight=False,
        force_jupyter=False,
        # Jupyter sets FORCE_COLOR, which must not put escape codes into a string.
        force_terminal=False if isinstance(stream, io.StringIO) else None,
    )


def print_sections(console: Console, sections: Iterable[Sequence[RenderableType]]) -> None:
    """Without the spaces that pad a table's rows, which wrap once a window is narrowed."""
    for number, section in enumerate(filter(None, sections)):
        if number:
            console.print()
        for segments in console.render_lines(Group(*section), pad=False):
            line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            line.rstrip()
            console.print(line, soft_wrap=True)


def text(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style)


def columns(alignments: str) -> Table:
    """A borderless table. One letter a column: `r` right, `l` left, `c` cut to fit, `w` wrapped."""
    table = Table.grid(padding=(0, 2))
    for letter in alignments:
        table.add_column(
            justify="right" if letter == "r" else "left",
            no_wrap=letter in "rl",
            overflow="fold" if letter == "w" else "ellipsis",
        )
    return table


def cut(value: object, style: str = "") -> Text:
    """Text for a `c` column."""
    return Text(printable(str(value)), style, no_wrap=True, overflow="ellipsis")


def sparkline(levels: list[int], encoding: str) -> str:
    sparks = "▁▂▃▄▅▆▇█" if encoding.startswith("utf") else "_.-=+*%#"
    top = max([1, *levels])
    return "".join(sparks[max(level, 0) * (len(sparks) - 1) // top] for level in levels)
