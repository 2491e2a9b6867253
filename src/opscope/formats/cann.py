"""What the files of Huawei's tools have in common: folder trees, stacks and device names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from opscope.formats.cells import BadCell, is_blank, normalise
from opscope.trace.sites import Frame

_MAX_DEPTH = 5
_MAX_FILES = 100_000
_RAW_PARTS = re.compile(r"\..*|FRAMEWORK|mindstudio_profiler_log|__pycache__")
_PYTHON_FRAME = re.compile(r"\s*(.+?)\((\d{1,9})\): ?(.*?);?\s*")
_NATIVE_FRAME = re.compile(r"\s*(.+?)\(([^+)]*)[^)]*\) ?\[0x\w+\]\s*")
_DEVICE = re.compile(r"(npu|cuda|ascend|device)?(\d{1,5})")


def files_under(path: Path) -> Iterator[Path]:
    """A file itself, or the files below a folder but for the profilers' raw data."""
    if path.is_file():
        yield path
    seen = 0
    for folder, folders, files in os.walk(path):
        here = Path(folder)
        raw = "data" in folders and re.fullmatch(r"host|device_\d+", here.name)
        deep = len(here.relative_to(path).parts) >= _MAX_DEPTH
        skipped = {"data", "sqlite"} if raw else set(folders) if deep else set()
        folders[:] = sorted(f for f in folders if f not in skipped and not _RAW_PARTS.fullmatch(f))
        for name in [] if raw else sorted(files):
            if not name.startswith(".") and (here / name).is_file():
                yield here / name
        if (seen := seen + len(files)) > _MAX_FILES:
            return


def parse_stack(text: str) -> tuple[Frame, ...]:
    """Lines like `file(line): function` or `library(symbol+0x1) [0x2]`, innermost first."""
    frames = []
    for line in re.split(r"[\r\n]+|;(?=[/<])", text):
        if match := _PYTHON_FRAME.fullmatch(line[:2000]):
            # The collector's own dispatch mode is on every stack, and is not the user's code.
            if not re.search(r"(?:msmemscope|msleaks)/\w+\.py$", match[1]):
                frames.append(Frame(match[1], int(match[2]), match[3]))
        elif match := _NATIVE_FRAME.fullmatch(line[:2000]):
            frames.append(Frame(match[1], 0, match[2]))
    return tuple(frames)


def device_name(cell: str) -> str:
    """`0` and `NPU:0` are `npu:0`. Empty where the file does not say."""
    text = normalise(re.sub(r"[.,]0+\s*$", "", cell))
    if text.startswith(("host", "cpu")):
        return "cpu"
    if is_blank(cell) or cell.strip() in ("-1", "9999", "4294967295"):
        return ""
    if match := _DEVICE.fullmatch(text):
        return f"{'cuda' if match[1] == 'cuda' else 'npu'}:{int(match[2])}"
    raise BadCell(cell, "is not a device: correct it, or export the file again")
