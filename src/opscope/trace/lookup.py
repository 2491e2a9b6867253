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
        steps = trace.steps.take(trace.steps.process == each)
        rows = process == each if len(trace.processes) > 1 else slice(None)
        step = np.searchsorted(steps.begin_ns, time_ns[rows], "right") - 1
        inside = (step >= 0) & (time_ns[rows] < steps.end_ns[step])
        numbers[rows] = np.where(inside, steps.number[step], -1)
    return numbers
