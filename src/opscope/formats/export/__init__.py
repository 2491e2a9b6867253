"""Write a Trace in the formats of other tools.

Each format's module has `write(job, path)`, and adds to `job.notes` what the user should know.
"""

from __future__ import annotations

import os
import tempfile
from importlib import import_module
from pathlib import Path

from opscope.common.errors import OpscopeError
from opscope.formats.export.job import Job, Memory

__all__ = ["Job", "Memory", "destination", "export"]

_NAMES_IN_A_FOLDER = {
    "perfetto": "trace.json",
    "snapshot": "snapshot.pickle",
    "memscope": "memscope_dump_0.db",
}


def destination(source: str, to: str, out: str) -> Path:
    """The file to write, or for Parquet the folder. It is never the input or a part of it."""
    path = Path(out)
    if to != "parquet" and (path.is_dir() or out.endswith(("/", os.sep))):
        path /= _NAMES_IN_A_FOLDER[to]
    real = Path(os.path.realpath(path))
    if os.path.exists(source) and any(
        p.exists() and p.samefile(source) for p in (real, *real.parents)
    ):
        raise OpscopeError(f"{path} would change the input {source}: give -o a path outside it")
    kind, fits = ("a folder", real.is_dir()) if to == "parquet" else ("a file", real.is_file())
    if os.path.lexists(real) and not fits:
        raise OpscopeError(f"{path} exists and is not {kind}: give -o another path")
    return path


def export(job: Job, to: str, path: Path) -> None:
    """Write beside `path` and then rename, so that a failure leaves what was there before."""
    real = Path(os.path.realpath(path))
    real.parent.mkdir(parents=True, exist_ok=True)
    beside = real if real.is_dir() else real.parent
    with tempfile.TemporaryDirectory(prefix=".opscope-", dir=beside) as scratch:
        draft = Path(scratch, path.name or "tables")
        import_module(f"{__name__}.{to}").write(job, draft)
        if real.is_dir():
            for file in draft.iterdir():
                file.replace(real / file.name)
        else:
            draft.replace(real)
