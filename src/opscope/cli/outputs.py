"""The files that `--html` and `--csv` name."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from opscope.common.errors import OpscopeError


def check_output(flag: str, file: str | None, *inputs: str) -> None:
    """Refuse early what would fail after the analysis, or would destroy an input."""
    if not file:
        return
    target = Path(file)
    if target.is_dir() or file.endswith(os.sep):
        raise OpscopeError(f"{file} is a folder: give {flag} the name of a file")
    if not target.parent.is_dir():
        raise OpscopeError(f"{target.parent} is not a folder: create it, or give {flag} another")
    if not target.is_file():
        return
    real = target.resolve()
    for source in filter(Path.exists, map(Path, inputs)):
        inside = source.resolve() in real.parents and real.suffix not in (".html", ".htm")
        if inside or target.samefile(source):
            what = "part of the input" if inside else "the input"
            raise OpscopeError(f"{file} is {what}: give {flag} another name")


@contextlib.contextmanager
def open_output(file: str) -> Iterator[TextIO]:
    try:
        with open(file, "w", newline="", encoding="utf-8") as stream:
            yield stream
    except OSError as error:
        raise OpscopeError(f"cannot write {file} ({error.strerror}): choose another") from None
