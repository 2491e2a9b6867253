"""Reads the summary of each step."""

from __future__ import annotations

import numpy as np

from opscope.log import contract
from opscope.log.reader.definitions import Definitions
from opscope.trace.model import NEVER, Levels, StepMemory, Steps, Trace

STEP_ROW = np.dtype(
    [
        *((name, "<i8") for name in ("time_ns", "step", "allocated", "peak", "driver")),
        *(("device", "<u4"), ("source", "<u4")),
    ]
)


def read_steps(trace: Trace, data: bytes, definitions: Definitions) -> None:
    process = trace.processes[0]
    rows = np.frombuffer(data, STEP_ROW, len(data) // STEP_ROW.itemsize)
    sound = (rows["source"] < len(contract.STEP_SOURCES)) & (rows["step"] >= 0)
    sound &= (process.begin_ns <= rows["time_ns"]) & (rows["time_ns"] < NEVER)
    definitions.damaged |= not sound.all()
    rows = rows[sound]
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
