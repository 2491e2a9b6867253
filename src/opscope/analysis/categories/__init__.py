"""Decide what each block is for, where the recorder did not tag it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from opscope.analysis.categories.sharding import assign_sharded_modules, categorise_sharded
from opscope.log.codes import HELD_BY, Origin, Role
from opscope.log.notes.program import Detached
from opscope.trace.lookup import SLICE, at_rows, backward_sites
from opscope.trace.model import NEVER, Trace
from opscope.trace.notes import notes_of
from opscope.trace.sites import Frame, Site
from opscope.trace.table import Column

# How an operator's use of a block bears on its category.
_IN_BACKWARD, _FOR_GRAPH, _IN_MODULE, _ACCUMULATED = 1, 2, 4, 8


def categorise(trace: Trace) -> None:
    """Each rule overrides those before it, and the recorder's tags override them all."""
    blocks, sites, number = trace.blocks, trace.sites, trace.strings.add
    backward = backward_sites(trace)
    in_module = np.array([bool(site.module) for site in sites])
    use = _uses(trace, backward, in_module)
    from_backward = backward[blocks.site]
    from_graph = at_rows(trace.ops.builds_graph, blocks.op)
    pass_begins, pass_ends = _backward_passes(trace, from_backward)

    category = np.full(len(blocks), number("temporary"), np.int32)
    attached = np.isin(blocks.process, [note.process for note in notes_of(trace, Detached)])
    stayed = attached & (blocks.origin == Origin.EARLIER) & (blocks.free_ns == NEVER)
    if stayed.any():
        category[stayed] = number(f"{HELD_BY}no known variable")

    saved = (use & _IN_BACKWARD > 0) | backward[blocks.free_site]
    saved |= _awaits_backward(trace, from_graph | (use & _FOR_GRAPH > 0), pass_begins)
    category[saved & ~from_backward] = number("activation")

    recomputes = backward & np.array([_recomputes(site) for site in sites])
    recomputed = recomputes[blocks.site]
    category[recomputed & ~recomputes[blocks.free_site]] = number("activation")
    rows = np.flatnonzero(from_backward & ~recomputed)
    category[rows[~_are_scratch(trace, rows)]] = number("intermediate_gradient")

    made_outside = ~in_module[blocks.site] & ~from_backward & ~from_graph
    fed = made_outside & (use & (_FOR_GRAPH | _IN_MODULE) > 0)
    category[fed | (blocks.origin == Origin.EXTERNAL)] = number("input")

    copied = np.array([_copies_a_parameter(site.stack[:2]) for site in sites])
    category[copied[blocks.site]] = number("parameter")

    gradient = use & _ACCUMULATED > 0
    if "accesses" not in trace.features:  # then: whatever backward made that outlasts it
        rows = np.flatnonzero(from_backward)
        ends = pass_ends[np.searchsorted(pass_begins, blocks.alloc_ns[rows], "right") - 1]
        gradient[rows] |= (blocks.free_ns[rows] > ends) & ~backward[blocks.free_site[rows]]
    category[gradient] = number("gradient")

    category[_later_optimizer_state(trace)] = number("optimizer_state")

    tagged = np.flatnonzero(blocks.category)
    category[tagged] = blocks.category[tagged]
    categorise_sharded(trace, category)
    trace.blocks = replace(blocks, category=category)
    assign_sharded_modules(trace)


def _uses(trace: Trace, backward: Column, in_module: Column) -> Column:
    ops, accesses = trace.ops, trace.accesses
    accumulates = np.array([site.node.endswith("AccumulateGrad") for site in trace.sites])
    by_site = np.where(backward, _IN_BACKWARD, in_module * _IN_MODULE) + accumulates * _ACCUMULATED
    by_op = by_site.astype(np.uint8)[ops.site] | ops.builds_graph * np.uint8(_FOR_GRAPH)
    use = np.zeros(len(trace.blocks) + 1, np.uint8)  # a spare last row, for block -1
    for start in range(0, len(accesses) if by_op.any() else 0, SLICE):
        part = accesses.take(slice(start, start + SLICE))
        flags = by_op[part.op]
        read = (part.role == Role.READ) | (part.role == Role.UPDATE)
        for flag in (_IN_BACKWARD, _FOR_GRAPH, _IN_MODULE):
            use[part.block[read & (flags & flag > 0)]] |= flag
        # The incoming gradient becomes `.grad`, or is only read, into the one that is there.
        use[part.block[(part.role != Role.READ) & (flags & _ACCUMULATED > 0)]] |= _ACCUMULATED
    return use[:-1]


def _recomputes(site: Site) -> bool:
    """Whether activation checkpointing is running a part of the forward pass again."""
    return any(frame.file.endswith("/torch/utils/checkpoint.py") for frame in site.run_by_node)


def _are_scratch(trace: Trace, rows: Column) -> Column:
    """A mask of the rows freed within their operator, or without operators within their node."""
    blocks, op = trace.blocks, trace.blocks.op[rows]
    in_operator = blocks.free_ns[rows] <= at_rows(trace.ops.end_ns, op)
    return np.where(op >= 0, in_operator, blocks.free_site[rows] == blocks.site[rows])


def _backward_passes(trace: Trace, from_backward: Column) -> tuple[Column, Column]:
    """The first and last allocation of each unbroken run of allocations in backward."""
    if not from_backward.any():
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    order = np.argsort(trace.blocks.alloc_ns, kind="stable")
    edges = np.diff(from_backward[order].astype(np.int8), prepend=0, append=0)
    times = trace.blocks.alloc_ns[order]
    return times[edges[:-1] == 1], times[edges[1:] == -1]


def _awaits_backward(trace: Trace, in_graph: Column, pass_begins: Column) -> Column:
    """Blocks in a graph that no backward pass reached: memory ran out first, or it never runs."""
    blocks, ops = trace.blocks, trace.ops
    rows = np.flatnonzero(in_graph & (blocks.op >= 0))
    next_pass = np.append(pass_begins, NEVER)[np.searchsorted(pass_begins, blocks.alloc_ns[rows])]
    # A value that nothing saved goes when the operator after it has used it.
    soon = ops.end_ns[np.minimum(blocks.op[rows] + 2, len(ops) - 1)]
    reached = {site.forward for site in trace.sites}
    untouched = np.array([site.stack not in reached for site in trace.sites])[blocks.site[rows]]
    unused = (next_pass == NEVER) | (untouched & (blocks.free_ns[rows] > next_pass))
    awaits = np.zeros(len(blocks), bool)
    awaits[rows] = unused & (blocks.free_ns[rows] >= soon)
    return awaits


def _later_optimizer_state(trace: Trace) -> Column:
    """The recorder tags state only now and then, but some optimizers replace theirs each step."""
    blocks, steps = trace.blocks, trace.steps
    tagged = blocks.category == trace.strings.add("optimizer_state")
    makes_state = np.zeros(len(trace.sites), bool)
    for site in np.unique(blocks.site[tagged]).tolist():
        makes_state[site] = any(frame.function == "step" for frame in trace.sites[site].stack)
    rows = np.flatnonzero(makes_state[blocks.site] & ~tagged)
    kept = np.zeros(len(rows), bool)
    for process in np.unique(blocks.process[rows]).tolist():
        ends = np.append(steps.end_ns[steps.process == process], NEVER)
        outlives = blocks.free_ns[rows] > ends[np.searchsorted(ends, blocks.alloc_ns[rows])]
        kept |= outlives & (blocks.process[rows] == process)
    return rows[kept]


def _copies_a_parameter(frames: tuple[Frame, ...]) -> bool:
    return any(name == "__deepcopy__" and file.endswith("parameter.py") for file, _, name in frames)
