"""Count once the shared memory that a parent hands to the children that it spawns."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from opscope.log.codes import Origin
from opscope.trace.model import Trace
from opscope.trace.sites import Site


def mark_inherited(trace: Trace) -> None:
    """The recorder does this for a forked child. A spawned one maps the tensors anew."""
    handed_over = np.array([_unpickles_arguments(site) for site in trace.sites])
    if handed_over.any():
        blocks = trace.blocks
        shared = handed_over[blocks.site] & (blocks.origin == Origin.EXTERNAL)
        trace.blocks = replace(blocks, origin=np.where(shared, Origin.INHERITED, blocks.origin))


def _unpickles_arguments(site: Site) -> bool:
    """multiprocessing's `_main` does so before it calls `_bootstrap`, which runs the target."""
    if not site.stack or "rebuild" not in site.stack[0].function:
        return False
    functions = {frame.function for frame in site.stack if "multiprocessing" in frame.file}
    return {"rebuild_tensor", "_main"} <= functions and "_bootstrap" not in functions
