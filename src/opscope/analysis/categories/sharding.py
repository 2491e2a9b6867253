"""What FSDP and DDP use for themselves, which is known by the function of torch that made it."""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile

import numpy as np

from opscope.common.paths import Owner, owner
from opscope.log.codes import Role
from opscope.trace.columns import runs
from opscope.trace.lookup import accesses_of
from opscope.trace.model import NEVER, Trace
from opscope.trace.sites import Site
from opscope.trace.table import Column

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


def categorise_sharded(trace: Trace, category: Column) -> None:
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


def assign_sharded_modules(trace: Trace) -> None:
    """FSDP gathers ahead of time and in hooks, so the module that is running says little.

    A gathered parameter belongs to the module that reads it. The all-gather's buffer, and any
    parameter that is not read, belong to the parent of the modules that were gathered together.
    """
    blocks, ops = trace.blocks, trace.ops
    gathered = blocks.category == trace.strings.find(_GATHERED)
    if not gathered.any():
        return
    own = gathered | (blocks.category == trace.strings.find(_COMMUNICATION))
    accesses, module = accesses_of(trace, np.flatnonzero(own)), blocks.module.copy()
    running = np.array([trace.strings.add(site.module) for site in trace.sites])[ops.site]

    reads = accesses.take((accesses.role == Role.READ) & gathered[accesses.block])
    reads = reads.take(running[reads.op] != 0)
    rows, first = np.unique(reads.block, return_index=True)
    module[rows] = running[reads.op[first]]

    writes = accesses.take((accesses.role == Role.WRITE) & gathered[accesses.block])
    in_modules = np.append(np.flatnonzero(running), -1)
    parents = np.zeros(len(ops), np.int32)  # for each operator that copies out of a buffer
    for copied in runs(writes.op):
        op, readers = int(writes.op[copied.start]), set(module[writes.block[copied]].tolist()) - {0}
        # An embedding's backward reads no parameter, but it is the next to run.
        readers = readers or {running[in_modules[in_modules[:-1].searchsorted(op)]]}
        parents[op] = trace.strings.add(_common_parent({trace.strings[each] for each in readers}))
    rest = accesses.take((parents[accesses.op] != 0) & (module[accesses.block] == 0))
    module[rest.block] = parents[rest.op]
    trace.blocks = replace(blocks, module=module)


def _common_parent(paths: set[str]) -> str:
    levels = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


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
