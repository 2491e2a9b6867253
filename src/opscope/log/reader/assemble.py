"""Makes a process's Trace from its events, its steps and its notes, and says what it lacks."""

from __future__ import annotations

import contextlib
import json
from dataclasses import replace

import numpy as np

from opscope.common.units import format_duration
from opscope.log import contract
from opscope.log.host import OWN_SAMPLES
from opscope.log.notes.collectives import Stall
from opscope.log.notes.process import Caveat, Ended, Features, Rank, RecordsValues
from opscope.log.reader.definitions import Definitions
from opscope.log.reader.devices import apply_device_notes, read_ooms
from opscope.log.reader.events import LogReader
from opscope.log.reader.host import read_host_memory
from opscope.log.reader.spans import Span, fill
from opscope.trace.model import NEVER, Levels, Note, StepMemory, Steps, Trace
from opscope.trace.notes import notes_of

_NAMED_DAMAGE = 3

STEP_ROW = np.dtype(
    [
        *((name, "<i8") for name in ("time_ns", "step", "allocated", "peak", "driver")),
        *(("device", "<u4"), ("source", "<u4")),
    ]
)


def make_trace(reader: LogReader, span: Span, steps: bytes) -> Trace:
    """With all that the process's small files and notes say."""
    files, definitions = reader.files, reader.definitions
    process = files.process
    trace = replace(definitions.trace, processes=[process], caveats=[])
    trace.notes = list(trace.notes)
    fill(trace, span)
    is_cut = reader.ends_early and process.state != "running"
    if is_cut:  # what was in flight where the damage begins is not what the process ended in
        trace.ops = replace(trace.ops, end_ns=np.minimum(trace.ops.end_ns, span.end_ns + 1))
    _read_steps(trace, steps, definitions, span.end_ns if is_cut else NEVER - 1)
    closed_ns = files.state.closed_ns if files.state.closed_ns < NEVER else 0
    trace.host_memory, is_sound = read_host_memory(files.folder, closed_ns)
    if not is_sound and process.state != "running":
        files.damage[OWN_SAMPLES] = "has damaged samples"
    read_ooms(trace, definitions)
    _apply_notes(trace)
    if process.exit_status and isinstance(seen_ns := files.ending.get("time_ns"), int):
        data = {"stopped": files.ending.get("stopped") is True}
        trace.notes.append(Note(Ended.KIND, seen_ns, 0, data))
    with contextlib.suppress(ValueError, RecursionError):  # most processes never stall
        trace.notes.append(Note(Stall.KIND, span.end_ns, 0, json.loads(files.stall)))
    apply_device_notes(trace)

    later = [] if is_cut else [closed_ns, *trace.steps.end_ns[-1:], *trace.ooms.time_ns]
    process.end_ns = int(max([span.end_ns, *later]))
    # A running program defines things after they were read here, and a full disk loses some.
    if definitions.damaged and process.state != "running" and not process.dropped:
        files.damage.setdefault(contract.DEFINITIONS, "does not match the events")
    process.damaged = bool(files.damage)
    trace.complete = process.state == "finished" and not (process.dropped or process.damaged)
    _add_features(trace, reader)
    if files.damage:
        trace.caveats.append(_damage_caveat(reader, span, is_cut))
    return trace


def _read_steps(trace: Trace, data: bytes, definitions: Definitions, until_ns: int) -> None:
    process = trace.processes[0]
    rows = np.frombuffer(data, STEP_ROW, len(data) // STEP_ROW.itemsize)
    sound = (rows["source"] < len(contract.STEP_SOURCES)) & (rows["step"] >= 0)
    sound &= (process.begin_ns <= rows["time_ns"]) & (rows["time_ns"] < NEVER)
    definitions.damaged |= not sound.all()
    rows = rows[sound & (rows["time_ns"] <= until_ns)]
    if not len(rows):
        return
    source = rows["source"].min()  # the program's own steps outrank its optimizer's
    rows = rows[rows["source"] == source]
    rows = rows[np.argsort(rows["time_ns"], kind="stable")]
    process.step_source = contract.STEP_SOURCES[source]
    devices = definitions.translate("device", rows["device"])
    trace.step_memory = StepMemory(
        rows["time_ns"], rows["step"], devices, rows["allocated"], rows["peak"]
    )
    known = rows["driver"] >= 0
    trace.levels = Levels(rows["time_ns"][known], devices[known], driver=rows["driver"][known])
    ends, first_rows = np.unique(rows["time_ns"], return_index=True)
    trace.steps = Steps(np.append(process.begin_ns, ends[:-1]), ends, rows["step"][first_rows])


def _apply_notes(trace: Trace) -> None:
    """Some notes add to what was known of the process when it started."""
    process = trace.processes[0]
    process.features += [row for note in notes_of(trace, Features) for row in note.data.rows]
    for claim in (note.data for note in notes_of(trace, Rank)):
        if claim.rank is not None:
            process.rank, process.world_size = claim.rank, claim.world_size
    trace.caveats += [note.data.text for note in notes_of(trace, Caveat)]


def _add_features(trace: Trace, reader: LogReader) -> None:
    process, meta = trace.processes[0], reader.files.meta
    trace.features = {str(row.get("name")) for row in process.features if row.get("usable")}
    trace.features |= {"endings", "holders"}
    if meta.level != "ops":
        trace.features -= {"operators", "accesses"}
    elif meta.steps:
        trace.features.discard("accesses")  # a block may have been used in a step left out
        trace.caveats.append(f"Operators were recorded only in steps {meta.steps}.")
    lost_uses = reader.ends_early or contract.DEFINITIONS in reader.files.damage
    if lost_uses and process.state != "running":
        trace.features.discard("accesses")
    if notes_of(trace, RecordsValues):
        trace.features.add("values")
    if meta.check:
        trace.features.add("check")
    if len(trace.segments):
        trace.features.add("segments")
    if process.engine == "python":
        trace.caveats.append(
            "The Python engine does not see CPU workspaces: that peak may be higher."
        )
    if process.dropped:
        trace.caveats.append("The log could not be written to its end: later events were dropped.")


def _damage_caveat(reader: LogReader, span: Span, is_cut: bool) -> str:
    files = reader.files
    problems = [f"{name} {problem}" for name, problem in files.damage.items()]
    if len(problems) > _NAMED_DAMAGE:
        problems[_NAMED_DAMAGE:] = [f"and {len(problems) - _NAMED_DAMAGE} more"]
    lost = []
    if span.after_gap:
        lost.append(
            f"the events of its first {format_duration(span.begin_ns - files.meta.begin_ns)}"
        )
    if is_cut:
        lost.append(f"the events after {format_duration(span.end_ns - files.meta.begin_ns)}")
    if contract.DEFINITIONS in files.damage:
        lost.append("some lines, names and notes")
    if contract.STEPS in files.damage:
        lost.append("the later steps")
    left_out = f" Left out: {'; '.join(lost)}." if lost else ""
    return f"The log of process {files.meta.pid} is damaged ({'; '.join(problems)}).{left_out}"
