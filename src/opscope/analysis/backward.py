"""Which sites belong to a backward pass."""

from __future__ import annotations

import numpy as np

from opscope.trace.model import Trace
from opscope.trace.table import Column


def backward_sites(trace: Trace) -> Column:
    """A mask. What autograd allocates or frees between two nodes shows only in the stack."""
    return np.array(
        [
            bool(site.node or (site.stack and site.stack[0].function == "_engine_run_backward"))
            for site in trace.sites
        ]
    )
