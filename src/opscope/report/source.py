"""Source lines for a report, where the files at hand are the ones that ran.

The views pass on `source_ns`: the time at which the trace began, or None to show no source.
"""

from __future__ import annotations

import linecache
import os

from opscope.common.paths import installed_name

_MAX_FILE_BYTES = 2**22


def source_line(file: str, line: int, source_ns: int | None) -> str:
    lines = [] if source_ns is None else _lines(file, source_ns)
    return lines[line - 1].strip() if 0 < line <= len(lines) else ""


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


def short_place(file: str, line: int) -> str:
    if not file:
        return "(no line)"
    return f"{short_path(file)}:{line}" if line > 0 else short_path(file)


def library_place(file: str, line: int, whole: bool) -> str:
    """The package and the file say enough, and leave room for the code."""
    parts = short_place(file, line).split("/")
    return "/".join(parts if whole or len(parts) < 4 else [parts[0], "...", parts[-1]])
