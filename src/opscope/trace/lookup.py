"""Follow a column's references into other tables."""

from __future__ import annotations

import numpy as np

from opscope.trace.model import Accesses, Trace
from opscope.trace.table import Column, T

SLICE = 1 << 20  # rows at a time, where a temporary for a whole long column would be too large


def at_rows(values: Column, rows: Column, missing: int = 0) -> Column:
    """`values[rows]`, with `missing` where a row is -1."""
    return np.append(values, values.dtype.type(missing))[rows]


def is_one_of(trace: Trace, texts: Column, *wanted: str) -> Column:
    """A mask of the rows of a text column that have one of the `wanted` values."""
    return np.isin(texts, [trace.strings.find(text) for text in wanted])


def on_device(trace: Trace, table: T, device: str) -> T:
    return table.take(table.columns()["device"] == trace.strings.find(device))


def op_name(trace: Trace, op: int) -> str | None:
    return trace.strings[trace.ops.name[op]] if op >= 0 else None


def backward_sites(trace: Trace) -> Column:
    """A mask of the sites."""
    return np.array([site.in_backward for site in trace.sites])


def runs_backward(trace: Trace) -> bool:
    return any(site.node for site in trace.sites)


def block_mask(trace: Trace, blocks: Column) -> Column:
    """A mask of these rows. It has a spare last item, so that block -1 can index it."""
    mask = np.zeros(len(trace.blocks) + 1, bool)
    mask[blocks], mask[-1] = True, False
    return mask


def accesses_of(trace: Trace, blocks: Column) -> Accesses:
    """Those of these rows of the blocks, in the trace's order."""
    wanted, column = block_mask(trace, blocks), trace.accesses.block
    starts = range(0, len(column) if len(blocks) else 0, SLICE)
    found = [np.flatnonzero(wanted[column[start : start + SLICE]]) + start for start in starts]
    return trace.accesses.take(np.concatenate(found)) if found else Accesses()


def first_layouts(accesses: Accesses, blocks: Column) -> Column:
    """The layout of the first of `accesses` to each of these rows of the blocks, or 0."""
    used, first = np.unique(accesses.block, return_index=True)
    at = np.searchsorted(used, blocks)
    return at_rows(accesses.layout[first], np.where(at_rows(used, at, -1) == blocks, at, -1))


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
