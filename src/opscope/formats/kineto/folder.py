"""Find the traces that a path holds, and join them."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from opscope.common.errors import OpscopeError
from opscope.formats.chrome_trace import opening_text
from opscope.formats.files import left_out
from opscope.formats.kineto.reader import read_file
from opscope.trace.hosts import separate_hosts, unnamed_hosts_caveat
from opscope.trace.merge import merge
from opscope.trace.model import BEFORE, NEVER, Trace

_SUFFIXES = (".json", ".gz")
_NUMBER = re.compile(r"\d+")
_RANK = re.compile(r'"distributedInfo"\s*:\s*\{[^{}]*?"rank"\s*:\s*(\d{1,7})\s*[,}]')


def detect(path: Path) -> bool:
    return bool(_trace_files(path) if path.is_dir() else opening_text(path))


def _trace_files(path: Path) -> list[Path]:
    """The traces in a folder, or failing that one level down."""
    if not path.is_dir():
        return [path]
    for pattern in ("*", "*/*"):
        if found := [file for file in sorted(path.glob(pattern)) if _is_trace(file)]:
            return found
    return []


def _is_trace(file: Path) -> bool:
    if file.name.startswith("."):
        return False
    try:
        text = opening_text(file)
    except OpscopeError:  # a damaged rank must not pass for an absent one
        return file.name.endswith(".json.gz")
    return '"traceEvents"' in text or '"deviceProperties"' in text or '"ph"' in text


def files_by_rank(path: Path) -> dict[int | None, list[Path]]:
    """Each rank's files, if all name their rank at their start. None has the unreadable ones."""
    found: dict[int | None, list[Path]] = defaultdict(list)
    for file in _trace_files(path):
        try:
            match = _RANK.search(opening_text(file))
        except OpscopeError:
            found[None].append(file)
            continue
        if not match:
            return {}
        found[int(match[1])].append(file)
    return dict(sorted(found.items(), key=lambda item: (item[0] is None, item[0])))


def unreadable_file_caveats(path: Path) -> list[str]:
    """For the files that are no traces but are named like them, since each may be a rank's."""
    if not path.is_dir():
        return []
    traces = set(_trace_files(path))
    names = {_NUMBER.sub("", file.name) for file in traces}
    beside = set(path.glob("*" if any(file.parent == path for file in traces) else "*/*"))
    return [
        left_out(str(file.relative_to(path)))
        for file in sorted(beside - traces)
        if file.suffix in _SUFFIXES and file.is_file() and not file.name.startswith(".")
        if _NUMBER.sub("", file.name) in names
        or ".pt.trace." in file.name
        or not file.stat().st_size
    ]


def read(path: Path) -> Trace:
    trace = read_files(_trace_files(path))
    if caveats := unreadable_file_caveats(path):
        trace.complete = False
        trace.caveats += caveats
    return trace


def read_files(files: list[Path]) -> Trace:
    caveats = []
    processes: list[list[Trace]] = []
    for trace, file in sorted(
        ((read_file(file), file) for file in files),
        key=lambda pair: (pair[0].processes[0].rank or 0, pair[0].processes[0].begin_ns),
    ):
        windows = next((w for w in processes if _is_same_process(w[-1], trace)), [])
        if windows and windows[-1].span() == trace.span():
            caveats.append(f"{file.name} repeats another file, and was counted once.")
        elif windows and windows[-1].span()[1] < trace.span()[0]:
            windows.append(trace)
        else:
            processes.append([trace])
    traces = [_join_windows(windows) for windows in processes]
    separate_hosts(traces)
    caveats += _shared_device_caveats(traces)
    trace = merge(traces)
    trace.caveats += caveats
    return trace


def _is_same_process(first: Trace, second: Trace) -> bool:
    a, b = first.processes[0], second.processes[0]
    return a.pid is not None and (a.pid, a.rank, a.host) == (b.pid, b.rank, b.host)


def _join_windows(windows: list[Trace]) -> Trace:
    """A repeating schedule writes one file a window. They follow each other, and do not add up."""
    if len(windows) == 1:
        return windows[0]
    for earlier, later in pairwise(windows):
        seam = later.processes[0].begin_ns - 1
        freed, born = earlier.blocks.free_ns, later.blocks.alloc_ns
        earlier.blocks = replace(earlier.blocks, free_ns=np.where(freed == NEVER, seam, freed))
        later.blocks = replace(later.blocks, alloc_ns=np.where(born == BEFORE, seam, born))
        time = later.levels.time_ns
        later.levels = replace(later.levels, time_ns=np.where(time == BEFORE, seam, time))
    trace = merge(windows)
    trace.processes = [replace(trace.processes[0], end_ns=trace.processes[-1].end_ns)]
    for name, table in trace.tables().items():
        if "process" in (columns := table.columns()):
            setattr(trace, name, type(table)(**columns | {"process": np.zeros(len(table))}))
    return trace


def _shared_device_caveats(traces: list[Trace]) -> list[str]:
    """A caveat where devices of one name may be on different hosts."""
    if all(trace.processes[0].host for trace in traces):
        return []
    users = Counter(trace.strings[d] for trace in traces for d in np.unique(trace.blocks.device))
    shared = sorted(device for device, count in users.items() if count > 1)
    return [unnamed_hosts_caveat(shared)] if shared else []
