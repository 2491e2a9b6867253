"""Open a recording, or another tool's file, for analysis."""

from __future__ import annotations

import os

from opscope.analysis.categories import categorise
from opscope.analysis.sharing import mark_inherited
from opscope.analysis.steps import infer_steps
from opscope.formats.registry import read
from opscope.trace.model import Trace


def complete(trace: Trace) -> Trace:
    """Add what a reader leaves to be inferred."""
    infer_steps(trace)
    if trace.format == "opscope":
        mark_inherited(trace)
        categorise(trace)
    return trace


def load_trace(path: str | os.PathLike[str]) -> Trace:
    return complete(read(path))
