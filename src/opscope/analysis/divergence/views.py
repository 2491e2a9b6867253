"""Trace a view back through the operators that made it, which have no values of their own."""

from __future__ import annotations

import numpy as np

from opscope.analysis.divergence.run import Run
from opscope.log.codes import Role
from opscope.trace.table import Column

Chain = list[tuple[str, int]]  # each view with the operator that returned it, or -1


def describe_view(run: Run, read: int) -> str:
    return _shown_view(run, run.reads.layout[read], run.reads.offset[read])


def _shown_view(run: Run, layout: int, offset: Column | int) -> str:
    own = run.trace.layouts[layout]
    return f"shape {list(own.shape)}, strides {list(own.strides or ())}, offset {offset}"


def views_before(run: Run, read: int, result: int) -> Chain:
    """The view that was read and those that it was made from, for the operator of `result`."""
    accesses = run.trace.accesses
    rows = run.accesses_to(run.reads.block[read])
    rows = rows[run.trace.ops.begin_ns[accesses.op[rows]] < run.time_ns[result]]
    rows = rows[accesses.role[rows] == Role.VIEW]
    ops, layouts, offsets = accesses.op[rows], accesses.layout[rows], accesses.offset[rows]
    is_returned = np.append(False, ops[1:] == ops[:-1])[: len(ops)]  # its input is logged first
    chain: Chain = []
    wanted, stop = (run.reads.layout[read], run.reads.offset[read]), len(rows)
    while True:
        at = np.flatnonzero((is_returned & (layouts == wanted[0]) & (offsets == wanted[1]))[:stop])
        if not len(at):
            return [*chain, (_shown_view(run, *wanted), -1)]
        op = int(ops[at[-1]])
        chain.append((_shown_view(run, *wanted), op))
        stop = int(np.argmax(ops == op))
        wanted = layouts[stop], offsets[stop]


def first_own_view(own: Chain, other: Chain) -> int:
    """The operator after the last view that both have, or -1."""
    shared, blamed = {view for view, _ in other}, -1
    for view, op in own:
        if view in shared or op < 0:
            break
        blamed = op
    return blamed
