"""Reads opscope's own recordings. docs/log-format.md describes them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from opscope.common.errors import OpscopeError
from opscope.log import contract
from opscope.log.reader.endings import add_ending
from opscope.log.reader.folder import check_version, part_folders, read_json
from opscope.log.reader.part import read_part
from opscope.log.reader.ranks import Family, families
from opscope.trace.hosts import separate_hosts
from opscope.trace.merge import merge
from opscope.trace.model import Trace


def detect(path: Path) -> bool:
    return (path / contract.HEADER).is_file() or (path / contract.META).is_file()


def read(path: Path) -> Trace:
    """`path` is a recording, or the folder of one process in it."""
    if (path / contract.META).is_file():
        return read_part(path)
    traces, problems = [], []
    for family in list_families(path):
        read_ones, failures = _read_each(family)
        traces += read_ones
        problems += failures
    return _join(traces, problems)


def list_families(recording: Path) -> list[Family]:
    check_version(read_json(recording / contract.HEADER), recording)
    folders = part_folders(recording)
    if not folders:
        raise OpscopeError(
            f"{recording} holds no events: the command did not start a Python that imported torch"
        )
    return families(folders)


def read_family(family: Family) -> Trace:
    """The first process of a rank's trace is its main one."""
    return _join(*_read_each(family))


def has_events(trace: Trace) -> bool:
    return bool(len(trace.blocks) or len(trace.ops) or len(trace.ooms))


def _read_each(family: Family) -> tuple[list[Trace], list[str]]:
    traces: list[Trace] = []
    problems = []
    for folder in family.folders:
        try:
            trace = read_part(folder)
        except (OpscopeError, OSError) as error:
            problems.append(str(error))
            if family.rank is not None and not traces:  # its workers must not pass for the rank
                break
            continue
        add_ending(trace, folder)
        process = trace.processes[0]
        process.rank, process.world_size = family.rank, family.world_size
        # Launchers, compile workers and the like import torch and never use it.
        if has_events(trace) or not traces:
            traces.append(trace)
    return traces, problems


def _join(traces: Sequence[Trace], problems: Sequence[str]) -> Trace:
    """A process that cannot be read is named in a caveat, unless all are so."""
    if not traces:
        raise OpscopeError(problems[0])
    kept = [trace for trace in traces if has_events(trace) or trace.processes[0].rank is not None]
    separate_hosts(kept)
    trace = merge(kept or traces[:1])
    trace.complete &= not problems
    trace.caveats += [f"A process is left out: {problem}." for problem in problems]
    return trace
