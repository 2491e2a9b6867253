"""Source lines for a report, where the files at hand are the ones that ran.

The views pass on `source_ns`: the time at which the trace began, or None to show no source.
"""

from __future__ import annotations

import linecache
import os
from typing import Protocol

from rich.text import Text

from opscope.common.paths import installed_name
from opscope.report.console import cut, text

_MAX_FILE_BYTES = 2**22


class Located(Protocol):
    """Any result that names a line. Its file is "" where the line is unknown."""

    @property
    def file(self) -> str: ...
    @property
    def line(self) -> int: ...


def place_and_code(at: Located | None, source_ns: int | None, style: str = "bold") -> Text:
    """One cell of a table, which loses the end of the code if it is too narrow."""
    code = text(f"  {source_line(at, source_ns)}", "dim")
    return cut("") + text(short_place(at), style) + code


def source_line(at: Located | None, source_ns: int | None) -> str:
    if not at or source_ns is None:
        return ""
    lines = _lines(at.file, source_ns)
    return lines[at.line - 1].strip() if 0 < at.line <= len(lines) else ""


def _lines(file: str, begin_ns: int) -> list[str]:
    """Empty if the file is not here, or has been changed since the trace began."""
    cached = linecache.cache.get(file, ())
    if len(cached) == 4 and cached[1] is None:  # a notebook's cell, which has no file
        return linecache.getlines(file)
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return []
    # A trace can name any path, so only Python source is opened.
    if not file.endswith(".py") or not os.path.isfile(file) or status.st_size > _MAX_FILE_BYTES:
        return []
    linecache.checkcache(file)
    return linecache.getlines(file) if status.st_mtime_ns <= begin_ns else []


def short_path(file: str) -> str:
    """Relative to the working folder or to site-packages, or else its last two parts."""
    here = os.path.join(os.getcwd(), "")
    if name := installed_name(file):
        return name
    file = os.path.normpath(file)
    if file.startswith(here):
        return file.removeprefix(here)
    return "/".join(file.replace("\\", "/").split("/")[-2:])


def short_place(at: Located | None) -> str:
    if not at or not at.file:
        return "(no line)"
    return f"{short_path(at.file)}:{at.line}" if at.line > 0 else short_path(at.file)


def library_place(at: Located, whole: bool) -> str:
    """The package and the file say enough, and leave room for the code."""
    parts = short_place(at).split("/")
    return "/".join(parts if whole or len(parts) < 4 else [parts[0], "...", parts[-1]])
