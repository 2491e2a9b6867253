"""Reads the log of one process into a Trace."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from opscope.common.units import format_bytes
from opscope.log import contract
from opscope.log.reader import folder as files
from opscope.log.reader.blocks import SerialIndex, join_blocks, read_live
from opscope.log.reader.definitions import Definitions
from opscope.log.reader.devices import apply_device_notes
from opscope.log.reader.events import Gatherer
from opscope.log.reader.host import read_host_memory
from opscope.log.reader.steps import read_steps
from opscope.trace.model import NEVER, Accesses, Marks, Ooms, Ops, Trace, is_time


def read_part(folder: Path) -> Trace:
    meta, state = files.read_meta(folder), files.read_state(folder)
    process = files.describe_process(folder, meta, state)
    trace = Trace("opscope", str(folder), processes=[process])
    definitions = Definitions(trace)
    text = _read_if_there(folder / contract.DEFINITIONS)
    definitions.feed(text[: text.rfind(b"\n") + 1])  # the last line may be torn

    volumes = files.volumes(folder)
    intact = _read_events(trace, folder, volumes, definitions)
    read_steps(trace, _read_if_there(folder / contract.STEPS), definitions)
    trace.host_memory, host_intact = read_host_memory(folder, state.closed_ns)
    intact &= host_intact
    _read_ooms(trace, definitions)
    _apply_notes(trace)
    apply_device_notes(trace)
    closed_ns = state.closed_ns if process.begin_ns <= state.closed_ns < NEVER else 0
    process.end_ns = max(closed_ns, _last_time(trace))

    if state.closed_ns:
        last_volume_bytes = _size(volumes[max(volumes)]) if volumes else -1
        intact &= last_volume_bytes >= state.last_volume_bytes
        intact &= len(text) >= state.definition_bytes
    # A running program defines things after they were read here, and a full disk loses some.
    intact &= not definitions.damaged or process.state == "running" or bool(process.dropped)
    trace.complete = intact and process.state == "finished" and not process.dropped
    _describe(trace, meta, intact)
    return trace


def _read_if_there(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() else b""


def _size(file: Path) -> int:
    return file.stat().st_size if file.is_file() else -1


def _read_events(
    trace: Trace, folder: Path, volumes: dict[int, Path], definitions: Definitions
) -> bool:
    gatherer = Gatherer(definitions)
    first, carried = min(volumes, default=1), 0
    intact = list(volumes) == list(range(first, first + len(volumes)))
    if first > 1:
        try:
            allocs, tags = read_live(folder / f"{contract.LIVE}.{first}")
            gatherer.append("allocs", allocs)
            gatherer.append("tags", tags)
            carried = len(allocs["serial"])
        except FileNotFoundError:
            intact = False
    for volume in volumes.values():
        try:
            gatherer.read(volume)
        except FileNotFoundError:  # a running program has dropped it meanwhile
            intact = False

    allocs, frees = gatherer.take("allocs"), gatherer.take("frees")
    trace.ops, trace.marks = Ops(**gatherer.take("ops")), Marks(**gatherer.take("marks"))
    if first > 1:
        recent = (trace.ops.begin_ns, allocs["alloc_ns"][carried:], frees["time_ns"])
        latest_carried = int(allocs["alloc_ns"][:carried].max(initial=trace.processes[0].begin_ns))
        starts = [int(times.min()) for times in recent if len(times)]
        trace.processes[0].detail_from_ns = min(starts, default=latest_carried)
    trace.blocks, trace.segments = join_blocks(
        allocs, frees, gatherer.take("tags"), definitions, carried
    )
    accesses = gatherer.take("accesses")
    accesses["block"] = SerialIndex(trace.blocks.serial).rows(accesses.pop("serial"))
    trace.accesses = Accesses(**accesses)
    if (trace.accesses.op[1:] < trace.accesses.op[:-1]).any():  # threads' chunks interleave
        trace.accesses = trace.accesses.take(np.argsort(trace.accesses.op, kind="stable"))
    return intact and not gatherer.damaged


def _read_ooms(trace: Trace, definitions: Definitions) -> None:
    if not definitions.ooms:
        return
    time_ns, site, thread, device, size, device_free, stream = np.array(definitions.ooms).T
    ops, rows = trace.ops, np.full(len(time_ns), -1)
    for failing in np.unique(thread):
        own, failures = np.flatnonzero(ops.thread == failing), thread == failing
        if len(own):
            last = own[np.searchsorted(ops.begin_ns[own], time_ns[failures]) - 1]
            inside = (ops.begin_ns[last] <= time_ns[failures]) & (
                time_ns[failures] <= ops.end_ns[last]
            )
            rows[failures] = np.where(inside, last, -1)
    trace.ooms = Ooms(
        time_ns=time_ns,
        size=size,
        device=definitions.translate("device", device),
        device_free=device_free,
        stream=stream,
        site=definitions.translate("site", site),
        op=rows,
    )


def _apply_notes(trace: Trace) -> None:
    """Some notes add to what was known of the process when it started."""
    process = trace.processes[0]
    for note in trace.notes:
        if note.kind == "features" and isinstance(rows := note.data.get("rows"), list):
            process.features += [row for row in rows if isinstance(row, dict)]
        elif note.kind == "rank" and isinstance(rank := note.data.get("rank"), int):
            size = note.data.get("world_size")
            process.rank, process.world_size = rank, size if isinstance(size, int) else None
        elif note.kind == "caveat":
            trace.caveats.append(str(note.data.get("text")))


def _last_time(trace: Trace) -> int:
    columns = (
        *(trace.ops.begin_ns, trace.ops.end_ns, trace.blocks.alloc_ns, trace.blocks.free_ns),
        *(trace.marks.time_ns, trace.steps.end_ns, trace.ooms.time_ns),
    )
    begin = trace.processes[0].begin_ns
    return max(int(times.max(initial=begin, where=is_time(times))) for times in columns)


def _describe(trace: Trace, meta: files.Meta, intact: bool) -> None:
    process = trace.processes[0]
    trace.features = {str(row.get("name")) for row in process.features if row.get("usable")}
    trace.features |= {"endings", "holders"}
    if meta.level != "ops":
        trace.features -= {"operators", "accesses"}
    elif meta.steps:
        trace.features.discard("accesses")  # a block may have been used in a step left out
        trace.caveats.append(f"Operators were recorded only in steps {meta.steps}.")
    if meta.check:
        trace.features.add("check")
    if len(trace.segments):
        trace.features.add("segments")
    if process.engine == "python":
        trace.caveats.append(
            "The Python engine does not see CPU workspaces: that peak may be higher."
        )
    if process.detail_from_ns:
        trace.caveats.append(
            f"Old detail was dropped to keep the log within {format_bytes(meta.max_size)}"
            " (--max-size): the peak and the counts cover its latest part, and what was live then."
        )
    if process.dropped:
        trace.caveats.append("The log could not be written to its end: later events were dropped.")
    if not intact:
        trace.caveats.append("The log is cut or damaged: figures cover what could be read.")
