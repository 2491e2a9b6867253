"""Find the traces that a path holds, and join them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from opscope._errors import OpscopeError
from opscope.formats.chrome_trace import opening_text
from opscope.formats.kineto.reader import read_file
from opscope.trace.merge import merge
from opscope.trace.model import BEFORE, NEVER, Trace

_SUFFIXES = (".json", ".gz")


def detect(path: Path) -> bool:
    return bool(rank_files(path) if path.is_dir() else opening_text(path))


def rank_files(path: Path) -> list[Path]:
    """The traces in a folder, or failing that one level down. `read` takes each by itself."""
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


def read(path: Path) -> Trace:
    caveats = []
    processes: list[list[Trace]] = []
    for trace, file in sorted(
        ((read_file(file), file) for file in rank_files(path)),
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
    caveats += _separate_hosts(traces)
    trace = merge(traces)
    trace.caveats += caveats
    for file in sorted(path.glob("*.json*")):
        if file.suffix in _SUFFIXES and file.is_file() and not file.stat().st_size:
            trace.complete = False
            trace.caveats.append(f"{file.name} is empty, so a rank may be missing.")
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
    for name, table in _tables_with(trace, "process"):
        setattr(trace, name, replace(table, process=0))
    return trace


def _separate_hosts(traces: list[Trace]) -> list[str]:
    """Each host has its own cuda:0. Gives a caveat where the files do not name their hosts."""
    users: dict[str, list[Trace]] = defaultdict(list)
    for trace in traces:
        devices = np.concatenate([table.device for _, table in _tables_with(trace, "device")])
        for name in np.flatnonzero(np.bincount(devices)):
            users[trace.strings[name]].append(trace)
    doubtful = []
    for device, sharing in users.items():
        hosts = {trace.processes[0].host for trace in sharing}
        if len(hosts) > 1 and "" not in hosts:
            for trace in sharing:
                _rename(trace, device, f"{device} ({trace.processes[0].host})")
        elif (
            "" in hosts
            and sum(trace.strings.find(device) in trace.blocks.device for trace in sharing) > 1
        ):
            doubtful.append(device)
    caveat = (
        f"The traces do not name their hosts, so the memory of all ranks on {', '.join(doubtful)}"
        " is added up: give one rank's file to see its own."
    )
    return [caveat] if doubtful else []


def _rename(trace: Trace, device: str, new_name: str) -> None:
    old, new = trace.strings.find(device), trace.strings.add(new_name)
    for name, table in _tables_with(trace, "device"):
        setattr(
            trace, name, replace(table, device=np.where(table.device == old, new, table.device))
        )


def _tables_with(trace: Trace, column: str) -> list[tuple[str, Any]]:
    return [(name, table) for name, table in trace.tables().items() if hasattr(table, column)]
