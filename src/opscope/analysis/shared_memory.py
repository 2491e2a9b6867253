"""Count once the shared memory that several processes map."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from opscope.log.codes import Origin
from opscope.log.notes.program import SharedMemory
from opscope.trace.model import NEVER, Trace
from opscope.trace.notes import notes_of
from opscope.trace.sites import Site


def mark_inherited(trace: Trace) -> None:
    """The recorder does this for what a fork shares. A tensor that is sent is mapped anew.

    A mapping that ends before an earlier one is not counted. One that lasts longer takes over.
    """
    _mark_forked_earlier(trace)
    blocks = trace.blocks
    in_arguments = np.array([_unpickles_arguments(site) for site in trace.sites])
    shared = _mappings_by_file(trace)
    if not shared and not in_arguments.any():
        return
    origin, free_ns = blocks.origin.copy(), blocks.free_ns.copy()
    # The parent holds a spawned child's arguments, even if its own log is not in this trace.
    origin[in_arguments[blocks.site] & (origin == Origin.EXTERNAL)] = Origin.INHERITED
    process_ends = np.array([process.end_ns or NEVER for process in trace.processes])
    unmapped_ns = np.minimum(free_ns, process_ends[blocks.process])
    for rows in shared:
        origin[rows] = blocks.origin[rows]
        counted, *later = sorted(rows, key=lambda row: blocks.alloc_ns[row])
        for row in later:
            if unmapped_ns[row] <= unmapped_ns[counted]:
                origin[row] = Origin.INHERITED
                continue
            if blocks.alloc_ns[row] < unmapped_ns[counted]:
                free_ns[counted] = blocks.alloc_ns[row]
            counted = row
    trace.blocks = replace(blocks, origin=origin, free_ns=free_ns)


def _mark_forked_earlier(trace: Trace) -> None:
    """What a fork shared before an attach has the same address and size in parent and child."""
    blocks = trace.blocks
    numbers = {(process.host, process.pid): n for n, process in enumerate(trace.processes)}
    parents = [numbers.get((process.host, process.parent_pid)) for process in trace.processes]
    if all(parent is None for parent in parents):
        return
    rows = np.flatnonzero(blocks.origin == Origin.EARLIER)
    rows = rows[blocks.device[rows] == trace.strings.add("cpu")]
    places = blocks.address[rows] ^ (blocks.size[rows].astype(np.uint64) << np.uint64(32))
    process, origin = blocks.process[rows], blocks.origin.copy()
    for child in np.unique(process).tolist():
        if parents[child] is not None:
            same = np.isin(places, places[process == parents[child]])
            origin[rows[same & (process == child)]] = Origin.INHERITED
    trace.blocks = replace(blocks, origin=origin)


def _mappings_by_file(trace: Trace) -> list[list[int]]:
    """The rows of the blocks that map each file of shared memory, where there are several."""
    files = {(n.process, n.data.serial): n.data.file for n in notes_of(trace, SharedMemory)}
    if not files:
        return []
    blocks, mappings = trace.blocks, defaultdict(list)
    noted = np.isin(blocks.serial, [serial for _, serial in files])
    for row in np.flatnonzero(noted & (blocks.origin != Origin.INHERITED)).tolist():
        process = int(blocks.process[row])
        if file := files.get((process, int(blocks.serial[row]))):
            mappings[trace.processes[process].host, file].append(row)
    return [rows for rows in mappings.values() if len(rows) > 1]


def _unpickles_arguments(site: Site) -> bool:
    """multiprocessing's `_main` does so before it calls `_bootstrap`, which runs the target."""
    functions = {frame.function for frame in site.stack if "multiprocessing" in frame.file}
    rebuilds = any(function.startswith("rebuild_") for function in functions)
    return rebuilds and "_main" in functions and "_bootstrap" not in functions
