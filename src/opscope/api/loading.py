"""Open a recording, or another tool's file, for analysis."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from opscope.analysis.categories import categorise
from opscope.analysis.categories.inference import categorise_inference
from opscope.analysis.phases import assign_phases
from opscope.analysis.shared_memory import mark_inherited
from opscope.analysis.steps import infer_steps
from opscope.api.long_steps import steps_of_long_log
from opscope.formats.registry import read
from opscope.log import reader
from opscope.trace.model import Steps, Trace


def load_trace(
    path: str | os.PathLike[str], fold: bool = False, detail: Sequence[tuple[int, int]] = ()
) -> Trace:
    """With `fold`, a long log is summarised, but not between the times in `detail`."""
    if fold and reader.detect(Path(path)):
        return complete(replace(reader.read(Path(path), fold, detail), path=str(Path(path))))
    return complete(read(path))


def complete(trace: Trace) -> Trace:
    """Add what a reader leaves to be inferred."""
    if trace.folded_spans():
        unmarked = [n for n, process in enumerate(trace.processes) if not process.step_source]
        found = [steps_of_long_log(trace, number) for number in unmarked]
        trace.steps = Steps.concatenate([trace.steps, *found])
    else:
        infer_steps(trace)
    if any(process.folder for process in trace.processes):
        mark_inherited(trace)
        categorise(trace)
        assign_phases(trace)
        categorise_inference(trace)
    elif "stacks" in trace.features:
        assign_phases(trace)
    return trace
