"""cuBLAS workspaces that pile up because each step runs on a new stream or thread."""

from __future__ import annotations

import numpy as np

from opscope.analysis.context import Context
from opscope.analysis.results import MAX_FINDING_BLOCKS, Finding, place
from opscope.common.units import format_bytes
from opscope.trace.columns import rows_by_group
from opscope.trace.model import NEVER, WORKSPACE, Trace
from opscope.trace.sites import user_frame
from opscope.trace.table import Column

KINDS = ("growth",)

_MIN_STEPS = 5
_POOLED_STREAMS = 32  # `torch.cuda.Stream()` hands these out in turn, so the growth ends there


def find(context: Context) -> list[Finding]:
    trace, blocks = context.trace, context.trace.blocks
    rows = np.flatnonzero(blocks.category == trace.strings.find(WORKSPACE))
    rows = rows[blocks.free_ns[rows] == NEVER]
    groups = rows_by_group(blocks.process[rows], blocks.device[rows])
    return [finding for group in groups if (finding := _growth(trace, rows[group]))]


def blind_spots(context: Context) -> dict[str, str]:
    return {}


def _growth(trace: Trace, rows: Column) -> Finding | None:
    """`rows` are the workspaces of one process and device."""
    blocks = trace.blocks
    rows = rows[np.argsort(blocks.alloc_ns[rows])]
    process = blocks.process[rows[0]]
    step_ends = trace.steps.of(process).end_ns
    steps = np.unique(np.searchsorted(step_ends, blocks.alloc_ns[rows]))
    streams = len(np.unique(blocks.stream[rows]))
    # A fixed set of streams, used in turn, stops short of both.
    unbounded = steps[-1] >= len(step_ends) - 1 or streams >= _POOLED_STREAMS
    if len(steps) < _MIN_STEPS or not unbounded:
        return None
    total = int(blocks.size[rows].sum())
    per_step = total // len(steps)
    return Finding(
        kind="growth",
        severity="advice",
        message=(
            f"cuBLAS workspaces grew to {format_bytes(total)} in {len(steps)} steps, on {streams}"
            " streams. torch keeps one for each stream and thread that multiplies matrices, and"
            f" reuses streams only after {_POOLED_STREAMS}. No tensor refers to them."
        ),
        rank=trace.processes[process].rank,
        location=place(user_frame(trace.sites[blocks.site[rows[-1]]].stack[1:])),
        bytes=total - per_step,
        bytes_per_step=per_step,
        remedy="Create the stream once, outside the loop, and use it in every step.",
        device=trace.strings[blocks.device[rows[0]]],
        blocks=rows[:MAX_FINDING_BLOCKS].tolist(),
    )
