"""Decide what each block is for, where the recorder did not tag it."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cache
from itertools import takewhile

import numpy as np

from opscope.common.paths import Owner, installed_name, owner
from opscope.log.codes import Origin, Role
from opscope.trace.lookup import SLICE, at_rows, backward_sites
from opscope.trace.model import NEVER, Trace
from opscope.trace.sites import Frame, Site
from opscope.trace.table import Column

_GATHERING = 3  # more blocks of one site than this, live at once, are being gathered
_JOINS = ("aten::cat", "aten::concat", "aten::concatenate", "aten::hstack", "aten::vstack")
_LIBRARY_CATEGORIES = {
    "kv_cache": re.compile(r"^transformers/cache_utils\.py:"),
    "gathered_output": re.compile(
        r"^transformers/trainer_pt_utils\.py:(nested|distributed)_concat$"
        r"|^accelerate/.*:(gather_for_metrics|pad_across_processes)$"
    ),
}

# What FSDP and DDP use for themselves is known by the function of torch that made it.
_GATHERED, _COMMUNICATION, _REDUCED = "gathered_parameter", "communication", "gradient"
_SHARDING_FILES = ("/distributed/fsdp/", "/nn/parallel/distributed.py")
_SHARDING_FUNCTIONS = {
    "init_all_gather_outputs": _GATHERED,
    "alloc_all_gather_outputs": _GATHERED,
    "foreach_all_gather": _COMMUNICATION,
    "foreach_all_gather_copy_out": _COMMUNICATION,
    "foreach_reduce": _REDUCED,
    "_ddp_init_helper": _COMMUNICATION,  # DDP's buckets, and then the same in their final order
    "_pre_forward": _COMMUNICATION,
}

# How an operator's use of a block bears on its category.
_IN_BACKWARD, _FOR_GRAPH, _IN_MODULE, _ACCUMULATED = 1, 2, 4, 8


def categorise(trace: Trace) -> None:
    """Earlier rules win: tag, gradient, input, activation, temporary."""
    blocks, sites, number = trace.blocks, trace.sites, trace.strings.add
    backward = backward_sites(trace)
    in_module = np.array([bool(site.module) for site in sites])
    use = _uses(trace, backward, in_module)
    from_backward = backward[blocks.site]
    from_graph = at_rows(trace.ops.builds_graph, blocks.op)
    pass_begins, pass_ends = _backward_passes(trace, from_backward)

    category = np.full(len(blocks), number("temporary"), np.int32)
    saved = (use & _IN_BACKWARD > 0) | backward[blocks.free_site]
    saved |= _awaits_backward(trace, from_graph | (use & _FOR_GRAPH > 0), pass_begins)
    category[saved & ~from_backward] = number("activation")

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
    _categorise_sharded(trace, category)
    trace.blocks = replace(blocks, category=category)


def categorise_by_phase(trace: Trace) -> None:
    """Find KV caches and gathered outputs among the temporaries and inputs of inference."""
    blocks, number = trace.blocks, trace.strings.add
    inferring = np.isin(blocks.phase, [number("eval"), number("generate")])
    unclaimed = np.isin(blocks.category, [number("temporary"), number("input")])
    in_module = np.array([bool(site.module) for site in trace.sites])[blocks.site]
    category = blocks.category.copy()

    rows = np.flatnonzero(inferring & (blocks.category == number("temporary")))
    category[rows[_outlive_their_pass(trace, rows)]] = number("gathered_output")
    extended = _extended_by_cat(trace) & inferring & unclaimed
    category[extended & ~in_module & (category == number("temporary"))] = number("gathered_output")
    category[extended & in_module] = number("kv_cache")
    for name, pattern in _LIBRARY_CATEGORIES.items():
        made_there = np.array([_passes_through(site.stack, pattern) for site in trace.sites])
        category[made_there[blocks.site] & unclaimed] = number(name)
    trace.blocks = replace(blocks, category=category)


def _passes_through(stack: tuple[Frame, ...], pattern: re.Pattern[str]) -> bool:
    return any(_matches(frame.file, frame.function, pattern) for frame in stack)


@cache
def _matches(file: str, function: str, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.search(f"{installed_name(file)}:{function}"))


def _outlive_their_pass(trace: Trace, rows: Column) -> Column:
    """A mask of the rows whose site gathers blocks: each is live many allocations later."""
    blocks = trace.blocks
    names = at_rows(trace.ops.name, blocks.op[rows])  # one line may run several operators
    keys = blocks.site[rows] * np.int64(len(trace.strings)) + names
    _, groups, counts = np.unique(keys, return_inverse=True, return_counts=True)
    order = np.lexsort((blocks.alloc_ns[rows], groups))
    group, now, later = groups[order], rows[order[:-_GATHERING]], rows[order[_GATHERING:]]
    outlives = (group[:-_GATHERING] == group[_GATHERING:]) & (
        blocks.free_ns[now] > blocks.alloc_ns[later]
    )
    outlives &= (blocks.op[now] != blocks.op[later]) | (blocks.op[now] < 0)  # not its workspaces
    often = np.bincount(group[:-_GATHERING][outlives], minlength=len(counts)) * _GATHERING > counts
    return often[groups]


def _extended_by_cat(trace: Trace) -> Column:
    """A mask of the blocks from sites that join their own earlier result to something new."""
    accesses, blocks, ops = trace.accesses, trace.blocks, trace.ops
    joins = np.isin(ops.name, [trace.strings.find(name) for name in _JOINS])
    rows = np.flatnonzero(joins[accesses.op] & (accesses.role == Role.READ) & (accesses.block >= 0))
    sites = ops.site[accesses.op[rows]]
    read = accesses.block[rows]
    joined = at_rows(joins, blocks.op)
    return joined & np.isin(blocks.site, sites[joined[read] & (sites == blocks.site[read])])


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


def _categorise_sharded(trace: Trace, category: Column) -> None:
    """Change `category`, which has one item a block. A user's label stays."""
    callers = [_sharding_callers(site) for site in trace.sites]
    if not any(callers):
        return
    blocks, number = trace.blocks, trace.strings.add
    made = np.array([number(_made_for(names)) for names in callers])[blocks.site]
    # A reduction's result becomes the sharded gradient, which the program frees. FSDP and the
    # backend's threads free the rest.
    by_program = [
        bool(site.stack and not own) for site, own in zip(trace.sites, callers, strict=True)
    ]
    kept = np.array(by_program)[blocks.free_site] | (blocks.free_ns == NEVER)
    # A device's history does not say what freed a block. Either way it holds gradients.
    kept |= (blocks.free_site == 0) & (blocks.device != trace.strings.find("cpu"))
    made[(made == number(_REDUCED)) & ~kept] = number(_COMMUNICATION)
    # A gathered parameter stands in its module for a while, where it is tagged as any other.
    is_open = np.isin(blocks.category, [0, number("parameter")]) & (made > 0)
    category[is_open] = made[is_open]


def _sharding_callers(site: Site) -> list[str]:
    """Those of FSDP and DDP, innermost first, as far as the program's own code."""
    frames = takewhile(lambda frame: owner(frame.file) == Owner.RUNTIME, site.stack)
    return [
        frame.function
        for frame in frames
        if any(part in frame.file for part in _SHARDING_FILES)
        and not (frame.function == "_pre_forward" and "/fsdp/" in frame.file)
    ]


def _made_for(callers: list[str]) -> str:
    return next((_SHARDING_FUNCTIONS[name] for name in callers if name in _SHARDING_FUNCTIONS), "")
