"""Choose the path of an export, and replace what is there only once the new one is whole."""

from __future__ import annotations

import os
from importlib import import_module
from pathlib import Path

from opscope.common.errors import OpscopeError
from opscope.common.files import replacing
from opscope.formats.export.common import Export

_NAMES_IN_A_FOLDER = {
    "perfetto": "trace.json",
    "snapshot": "snapshot.pickle",
    "memscope": "memscope_dump_0.db",
}


def destination(source: str, to: str, out: str) -> Path:
    """The file to write, or for Parquet the folder. It replaces only its own kind."""
    path = Path(out)
    named = to == "parquet" or not (path.is_dir() or out.endswith(("/", os.sep)))
    if not named:
        path /= _NAMES_IN_A_FOLDER[to]
    real = Path(os.path.realpath(path))
    if os.path.exists(source) and any(
        p.exists() and p.samefile(source) for p in (real, *real.parents)
    ):
        raise OpscopeError(f"{path} would change the input {source}: give -o a path outside it")
    if not os.path.lexists(real):
        return path
    kind, fits = ("a folder", real.is_dir()) if to == "parquet" else ("a file", real.is_file())
    if not fits:
        raise OpscopeError(f"{path} exists and is not {kind}: give -o another path")
    if not named:
        raise OpscopeError(f"{path} exists: give -o that file to replace it, or another name")
    if not os.access(real, os.W_OK):
        raise OpscopeError(f"{path} is read-only: give -o another path")
    empty = real.is_file() and not real.stat().st_size
    if not (empty or import_module(f"{__package__}.{to}").may_replace(real)):
        raise OpscopeError(
            f"writing {path} would replace a file that is not a {to} export: give -o another path"
        )
    return path


def write_export(export: Export, to: str, path: Path) -> None:
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        import_module(f"{__package__}.{to}").write(export, draft)
