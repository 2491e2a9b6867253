"""Choose the reader for a path by what it contains."""

from __future__ import annotations

import os
from importlib import import_module
from pathlib import Path

from opscope.common.errors import OpscopeError
from opscope.trace.model import Trace

# Each module has `detect(path) -> bool`, which is quick, and `read(path) -> Trace`.
# An Ascend export can contain a raw collection and a Chrome trace, so it comes before both.
_READERS = (
    "log.reader",
    "formats.snapshot",
    "formats.memscope",
    "formats.ascend",
    "formats.msprof.reader",
    "formats.kineto",
)


def read(path: str | os.PathLike[str]) -> Trace:
    path = Path(path)
    if not path.exists():
        raise OpscopeError(f"{path} does not exist: give a recording or a profiler's file")
    if not (path.is_dir() or path.is_file()):
        raise OpscopeError(f"{path} is not a regular file or a folder: save it to a file first")
    for name in _READERS:
        reader = import_module(f"opscope.{name}")
        if reader.detect(path):
            trace: Trace = reader.read(path)
            trace.path = str(path)
            return trace
    empty = not any(path.iterdir()) if path.is_dir() else not path.stat().st_size
    raise OpscopeError(
        f"{path} is {'empty' if empty else 'not in a format that opscope reads'}: give a recording,"
        " an allocator snapshot, a torch.profiler trace, an msMemScope dump or an Ascend profile,"
        " with any text saved as UTF-8"
    )
