"""What FSDP and DDP use for themselves, which is known by the function of torch that made it."""

from __future__ import annotations

from itertools import takewhile

import numpy as np

from opscope.common.paths import Owner, owner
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
