"""Reads opscope's own recordings. docs/log-format.md describes them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from opscope import _log
from opscope._errors import OpscopeError
from opscope.formats.recording.folder import check_version, part_folders, read_json
from opscope.formats.recording.part import read_part
from opscope.trace.merge import merge
from opscope.trace.model import Trace


def detect(path: Path) -> bool:
    return (path / _log.HEADER).is_file() or (path / _log.META).is_file()


def read(path: Path) -> Trace:
    """`path` is a recording, or the folder of one process in it."""
    if (path / _log.META).is_file():
        return read_part(path)
    check_version(read_json(path / _log.HEADER), path)
    folders = part_folders(path)
    if not folders:
        raise OpscopeError(
            f"{path} holds no events: the command did not start a Python that imported torch"
        )
    return read_parts(folders)


def read_parts(folders: Sequence[Path]) -> Trace:
    """Join these processes. One that cannot be read is named in a caveat, unless all are so."""
    traces, problems = [], []
    for folder in folders:
        try:
            traces.append(read_part(folder))
        except OpscopeError as error:
            problems.append(str(error))
    if not traces:
        raise OpscopeError(problems[0])
    traces.sort(key=lambda trace: trace.processes[0].begin_ns)
    # Launchers, compile workers and the like import torch and never use it.
    active = [trace for trace in traces if len(trace.blocks) or len(trace.ops) or len(trace.ooms)]
    trace = merge(active or traces[:1])
    trace.complete &= not problems
    trace.caveats += [f"A process is left out: {problem}." for problem in problems]
    return trace
