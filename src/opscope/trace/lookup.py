"""Follow a column's references into other tables."""

from __future__ import annotations

import numpy as np

from opscope.trace.model import Trace
from opscope.trace.table import Column


def at_rows(values: Column, rows: Column, missing: int = 0) -> Column:
    """`values[rows]`, with `missing` where a row is -1."""
    return np.append(values, values.dtype.type(missing))[rows]


def step_numbers(trace: Trace, time_ns: Column, process: Column) -> Column:
    """The number of the step that each process was in at each time, or -1."""
    numbers = np.full(len(time_ns), -1)
    for each in np.unique(trace.steps.process):
        steps = trace.steps.of(each)
        rows = process == each if len(trace.processes) > 1 else slice(None)
        numbers[rows] = at_rows(steps.number, steps.rows_at(time_ns[rows]), -1)
    return numbers


def step_at(trace: Trace, time_ns: int, process: int) -> int | None:
    steps = trace.steps
    during = (steps.process == process) & (steps.begin_ns <= time_ns) & (time_ns < steps.end_ns)
    return int(steps.number[during][0]) if during.any() else None
