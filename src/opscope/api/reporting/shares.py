"""Divide what a path holds into shares that can be read and analysed apart: one for each rank."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from opscope.api.loading import complete, load_trace
from opscope.log import contract
from opscope.log import reader as recording
from opscope.trace.merge import select
from opscope.trace.model import Trace
from opscope.trace.table import Column


@dataclass(eq=False)
class Share:
    """One attempt of one rank, or the processes that have no rank."""

    rank: int | None
    read: Callable[[], Trace]  # can be pickled if there are `paths`
    paths: list[Path] = field(default_factory=list)
    attempt: int = 0
    host: str = ""
    world_size: int | None = None
    block_rows: Column | None = None  # in the whole trace, unless they follow the previous share's

    def load(self) -> Trace:
        return complete(self.read()) if self.paths else self.read()

    def disk_bytes(self) -> int:
        files = (file for path in self.paths for file in (path, *path.glob("*")))
        return sum(map(_size, files))


@dataclass
class Job:
    path: str
    format: str
    shares: list[Share]
    gaps: list[str] = field(default_factory=list)  # caveats that make the job incomplete
    counts: dict[str, int] = field(default_factory=dict)  # those that no share can give


def open_path(path: str | os.PathLike[str]) -> Job | Trace:
    """A job if the path holds several ranks, or some of them. Otherwise its completed trace."""
    folder = Path(path).absolute()
    if (folder / contract.HEADER).is_file():
        shares = [
            Share(
                f.rank,
                partial(recording.read_family, f),
                f.folders,
                f.attempt,
                f.host,
                f.world_size,
            )
            for f in recording.list_families(folder)
        ]
        if any((share.world_size or 0) > 1 or share.rank or share.attempt for share in shares):
            return Job(str(Path(path)), "opscope", shares)
    elif folder.is_dir():
        from opscope.formats.kineto.folder import empty_file_caveats, files_by_rank, read_files

        if len(ranks := files_by_rank(folder)) > 1:
            shares = [Share(n, partial(read_files, files), files) for n, files in ranks.items()]
            return Job(str(Path(path)), "kineto", shares, empty_file_caveats(folder))
    return _divide(load_trace(path))


def _divide(trace: Trace) -> Job | Trace:
    """For the formats whose ranks are only known once all has been read."""
    rows: dict[int | None, list[int]] = {}
    for row, process in enumerate(trace.processes):
        rows.setdefault(process.rank, []).append(row)
    if len(rows.keys() - {None}) < 2:
        return trace
    shares = [
        Share(
            rank,
            partial(select, trace, rows[rank]),
            block_rows=np.flatnonzero(np.isin(trace.blocks.process, rows[rank])),
        )
        for rank in sorted(rows, key=lambda rank: (rank is None, rank))
    ]
    return Job(trace.path, trace.format, shares, counts=trace.counts)


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError:  # a running program has dropped it
        return 0
