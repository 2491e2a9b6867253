"""Operators whose uses of memory are not on record."""

from __future__ import annotations

import numpy as np

from opscope.trace.model import Trace
from opscope.trace.table import Column


def opaque_ops(trace: Trace) -> Column:
    """The rows of those with a sparse, nested or wrapper tensor, which names no block."""
    opaque = np.array(
        [
            one.strides is None and 0 not in one.shape and one.device != "meta"
            for one in trace.layouts
        ]
    )
    opaque[0] = False  # the unknown layout
    if "endings" not in trace.features or not opaque.any():
        return np.zeros(0, np.int32)
    return trace.accesses.op[opaque[trace.accesses.layout]]
