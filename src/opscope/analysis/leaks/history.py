"""One process as the search for leaks sees it, and what the user may tune in that search."""

from __future__ import annotations

from functools import cache, partial
from typing import Annotated

from msgspec import Struct

from opscope.analysis.context import Context
from opscope.analysis.detail import allocations_between
from opscope.analysis.leaks.holders import Scans
from opscope.analysis.options import threshold
from opscope.log.notes.program import Detached
from opscope.trace.notes import notes_of


class Thresholds(Struct, frozen=True):
    leak_min_steps: Annotated[int, threshold("N", "steps over which memory must grow", ge=2)] = 4
    leak_min_bytes: Annotated[
        int, threshold("SIZE", "the least growth a step that counts as a leak", ge=0)
    ] = 1024
    leak_marks: Annotated[
        tuple[str, ...],
        threshold(
            "A,B,C",
            "what is allocated between marks A and B must be free by C; or NAME[:N]",
            max_length=3,
        ),
    ] = ()
    growth_min_share: Annotated[
        float,
        threshold(
            "N", "the share of the peak at which growth that is read gets advice", ge=0, le=1
        ),
    ] = 0.05
    growth_min_bytes: Annotated[
        int, threshold("SIZE", "the least growth in all that gets advice", ge=0)
    ] = 2**18
    pinned_view_ratio: Annotated[
        float, threshold("N", "how many times larger than its views a storage must be", gt=1)
    ] = 4.0
    pinned_view_min_bytes: Annotated[
        int, threshold("SIZE", "the least memory that views must pin in all", ge=0)
    ] = 2**20

    def __post_init__(self) -> None:
        if len(self.leak_marks) == 2:
            raise ValueError("leak_marks takes three names, or one for all three")


class History:
    def __init__(self, context: Context, process: int) -> None:
        trace = context.trace
        self.context, self.trace, self.process = context, trace, process
        self.thresholds = context.options.of(Thresholds)
        self.min_steps = self.thresholds.leak_min_steps
        self.scans = Scans(trace, process)
        self.step_ends = trace.steps.of(process).end_ns
        self.steps_are_guessed = trace.processes[process].step_source == "loop"
        self.is_running = trace.processes[process].state == "running"
        self.is_detached = bool(notes_of(trace, Detached, process))  # and so it went on
        self.sees_uses = "accesses" in trace.features
        self.allocations_between = cache(partial(allocations_between, trace, process))
