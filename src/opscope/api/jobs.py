"""Open a path as a job, whose ranks can each be read and analysed without the others.

A long recording is folded: it is whole only in windows, and in the `detail` asked for.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from opscope.analysis.ranks.attempts import Attempt
from opscope.api.loading import complete, load_trace
from opscope.common.errors import OpscopeError
from opscope.log import contract
from opscope.log import reader as recording
from opscope.trace.merge import select
from opscope.trace.model import Trace
from opscope.trace.table import Column

Spans = Sequence[tuple[int, int]]


@dataclass(eq=False)
class RankReader:
    read: Callable[..., Trace]  # can be pickled if there are `paths`
    paths: list[Path] = field(default_factory=list)
    block_rows: Column | None = None  # in the job's trace, unless they follow the previous rank's

    def load(self, detail: Spans = ()) -> Trace:
        """Devices have their plain names here. Ask for `detail` only if the trace came folded."""
        trace = self.read(detail=detail) if detail else self.read()
        return complete(trace) if self.paths else trace

    def disk_bytes(self) -> int:
        size = 0
        for file in (file for path in self.paths for file in (path, *path.glob("*"))):
            with contextlib.suppress(OSError):  # a running program may have dropped it
                size += file.stat().st_size
        return size


@dataclass(eq=False)
class Job:
    path: str
    readers: dict[Attempt, RankReader]  # in order of rank and attempt
    gaps: list[str] = field(default_factory=list)  # caveats that make the job incomplete
    whole: Trace | None = None  # if its ranks were only known once all had been read

    def __post_init__(self) -> None:
        self.location = os.path.abspath(self.path)  # the working folder may change


def open_path(path: str | os.PathLike[str], detail: Spans = ()) -> Job | Trace:
    """A job if the path holds several ranks, or some of them. Otherwise its trace."""
    folder = Path(path).absolute()
    if (folder / contract.HEADER).is_file():
        readers = {
            Attempt(each.rank, each.attempt, each.host, each.world_size): RankReader(
                partial(recording.read_rank, each, fold=True), each.folders
            )
            for each in recording.list_ranks(folder)
        }
        if any((each.world_size or 0) > 1 or each.rank or each.number for each in readers):
            return Job(str(Path(path)), readers)
    elif folder.is_dir():
        from opscope.formats.kineto.folder import files_by_rank, read_files, unreadable_file_caveats

        if len(ranks := files_by_rank(folder)) > 1:
            readers = {
                Attempt(rank): RankReader(partial(read_files, files), files)
                for rank, files in ranks.items()
            }
            return Job(str(Path(path)), readers, unreadable_file_caveats(folder))
    return split_ranks(load_trace(path, fold=True, detail=detail))


def split_ranks(trace: Trace) -> Job | Trace:
    rows: dict[int | None, list[int]] = {}
    for row, process in enumerate(trace.processes):
        rows.setdefault(process.rank, []).append(row)
    if len(rows.keys() - {None}) < 2:
        return trace
    readers = {
        Attempt(rank): RankReader(
            partial(select, trace, rows[rank]),
            block_rows=np.flatnonzero(np.isin(trace.blocks.process, rows[rank])),
        )
        for rank in sorted(rows, key=lambda rank: (rank is None, rank))
    }
    return Job(trace.path, readers, whole=trace)


def load_rank(path: str, rank: int, detail: Spans = ()) -> Trace:
    """The last attempt of one rank, with its workers."""
    opened = open_path(path, detail)
    if isinstance(opened, Job):
        for attempt, reader in reversed(opened.readers.items()):
            if attempt.rank == rank:
                return replace(reader.load(detail), path=opened.path)
    elif rows := [row for row, each in enumerate(opened.processes) if each.rank == rank]:
        return select(opened, rows)
    raise OpscopeError(f"{path} has no rank {rank}: `opscope report` lists its ranks")
