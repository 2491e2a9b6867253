"""Reads the processes of a recording, or of one rank, and joins them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from opscope.common.errors import OpscopeError
from opscope.log import contract
from opscope.log.reader.folder import check_version, process_folders, read_json
from opscope.log.reader.process import is_long, read_process
from opscope.log.reader.ranks import RankLog, sort_into_ranks
from opscope.trace.hosts import separate_hosts
from opscope.trace.merge import merge
from opscope.trace.model import Process, Trace

SHARED_PEAK_CAVEAT = (
    "This long run was read in windows: each process's peak is exact, but the peak of a device that"
    " several share may be a little higher than shown."
)


def detect(path: Path) -> bool:
    return (path / contract.HEADER).is_file() or (path / contract.META).is_file()


def read(path: Path, fold: bool = False, detail: Sequence[tuple[int, int]] = ()) -> Trace:
    """`path` is a recording, or the folder of one process in it.

    With `fold`, a long log is summarised (see fold.py), but not between the times in `detail`.
    """
    if (path / contract.META).is_file():
        return read_process(path, fold and is_long([path]), detail)
    traces, problems = [], []
    for rank in list_ranks(path):
        read_ones, failures = _read_each(rank, fold, detail)
        traces += read_ones
        problems += failures
    return _join(traces, problems)


def list_ranks(recording: Path) -> list[RankLog]:
    check_version(read_json(recording / contract.HEADER), recording)
    folders = process_folders(recording)
    if not folders:
        raise OpscopeError(
            f"{recording} holds no events: the command did not start a Python that imported torch"
        )
    return sort_into_ranks(folders)


def read_rank(rank: RankLog, fold: bool = False, detail: Sequence[tuple[int, int]] = ()) -> Trace:
    """The first process of a rank's trace is its main one."""
    return _join(*_read_each(rank, fold, detail))


def has_events(trace: Trace) -> bool:
    return bool(len(trace.blocks) or len(trace.ops) or len(trace.ooms))


def _read_each(
    rank: RankLog, fold: bool, detail: Sequence[tuple[int, int]]
) -> tuple[list[Trace], list[str]]:
    traces: list[Trace] = []
    problems = []
    fold = fold and is_long(rank.folders)
    for folder in rank.folders:
        try:
            trace = read_process(folder, fold, detail)
        except (OpscopeError, OSError) as error:
            problems.append(str(error))
            if rank.rank is not None and not traces:  # its workers must not pass for the rank
                break
            continue
        process = trace.processes[0]
        process.rank, process.world_size = rank.rank, rank.world_size
        # Launchers, compile workers and the like import torch and never use it.
        if has_events(trace) or not traces:
            traces.append(trace)
    return traces, problems


def _join(traces: Sequence[Trace], problems: Sequence[str]) -> Trace:
    """A process that cannot be read is named in a caveat, unless all are so."""
    if not traces:
        raise OpscopeError(problems[0])
    kept = [trace for trace in traces if has_events(trace) or trace.processes[0].rank is not None]
    for trace in kept:
        trace.complete |= _ended_with_its_parent(trace.processes[0], traces)
    separate_hosts(kept)
    trace = merge(kept or traces[:1])
    trace.complete &= not problems
    if len(kept) > 1 and any(process.folded for process in trace.processes):
        trace.caveats.append(SHARED_PEAK_CAVEAT)
    trace.caveats += [f"A process is left out: {problem}." for problem in problems]
    return trace


def _ended_with_its_parent(child: Process, traces: Sequence[Trace]) -> bool:
    """Python terminates a daemon worker at a normal exit, after the parent's log has closed."""
    if child.state != "died" or child.exit_status is not None or child.dropped or child.damaged:
        return False
    return any(
        (parent.host, parent.pid, parent.rank) == (child.host, child.parent_pid, child.rank)
        and (parent.state, parent.exit_status) == ("finished", 0)
        for parent in (each.processes[0] for each in traces)
    )
