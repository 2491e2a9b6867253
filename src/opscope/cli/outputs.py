"""The files that `--html` and `--csv` name."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from opscope.common.errors import OpscopeError
from opscope.common.files import replacing

# A file is of an output's type if it has one of its suffixes, or begins as that output does.
_TYPES = {
    "--html": ("an HTML page", (".html", ".htm"), b"<!doctype html"),
    "--csv": ("a CSV table", (".csv",), b"name,a_index,"),
}


def check_output(flag: str, file: str | None, *inputs: str) -> None:
    """Refuse early what would fail after the analysis, or would destroy another kind of file."""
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
    what, suffixes, opening = _TYPES[flag]
    with open(real, "rb") as stream:
        start = stream.read(len(opening)).lower()
    if real.suffix.lower() not in suffixes and start not in (opening, b""):
        raise OpscopeError(f"{file} exists and is not {what}: give {flag} another name")
    if not os.access(real, os.W_OK):
        raise OpscopeError(f"{file} is read-only: give {flag} another name")


@contextlib.contextmanager
def open_output(file: str) -> Iterator[TextIO]:
    path = Path(file)
    is_stream = path.exists() and not path.is_file()  # a pipe or a terminal cannot be replaced
    try:
        with (
            contextlib.nullcontext(path) if is_stream else replacing(path) as draft,
            open(draft, "w", newline="", encoding="utf-8") as stream,
        ):
            yield stream
    except OSError as error:
        raise OpscopeError(f"cannot write {file} ({error.strerror}): choose another") from None
