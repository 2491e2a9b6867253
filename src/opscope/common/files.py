"""Replace a file whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which then takes the place of `path`, or of what a link there points to.

    If the draft is a folder and `path` is one already, its files join those that are there.
    """
    real = Path(os.path.realpath(path))
    beside = real if real.is_dir() else real.parent
    with tempfile.TemporaryDirectory(prefix=".opscope-", dir=beside) as scratch:
        draft = Path(scratch, path.name or "draft")
        yield draft
        moves = [(f, real / f.name) for f in draft.iterdir()] if real.is_dir() else [(draft, real)]
        for new, old in moves:
            if old.exists():
                shutil.copymode(old, new)
            new.replace(old)
