"""Memory that grows, with or without a use, and small views that keep large storages alive.

`growth` finds it at each site, `causes` adds its holder and its uses, `verdicts` decides, and
`findings` has the words.
"""

from __future__ import annotations

import numpy as np

from opscope.analysis.context import Context
from opscope.analysis.leaks import marks
from opscope.analysis.leaks.findings import explained, to_finding
from opscope.analysis.leaks.history import History, Thresholds
from opscope.analysis.leaks.verdicts import grows_in_a_short_run, verdicts
from opscope.analysis.results import ExplainedGrowth, Finding, one_per_cause
from opscope.trace.table import Column

__all__ = ["Thresholds"]

KINDS = ("leak", "pinned_view", "growth")


class _Results:
    def __init__(self, context: Context) -> None:
        self.findings: list[Finding] = []
        self.explained: list[ExplainedGrowth] = []
        self.leaked_rows: list[Column] = []
        self.grows_briefly = False
        for process in range(len(context.trace.processes)):
            history = History(context, process)
            found = verdicts(history)
            reported = [cause for cause, reason in found if not reason]
            self.findings += [to_finding(history, cause, reported) for cause in reported]
            self.explained += [explained(history, cause, why) for cause, why in found if why]
            self.leaked_rows += [cause.rows for cause in reported if not cause.purpose]
            self.grows_briefly |= grows_in_a_short_run(history)


def find(context: Context) -> list[Finding]:
    found = sorted(context.once(_Results).findings, key=lambda finding: -finding.bytes)
    return one_per_cause(found, lambda f: (f.kind, f.location or id(f))) + marks.find(context)


def explained_growth(context: Context) -> list[ExplainedGrowth]:
    """What grew and has no finding, the largest first."""
    firsts: dict[object, ExplainedGrowth] = {}
    for growth in sorted(context.once(_Results).explained, key=lambda growth: -growth.bytes):
        firsts.setdefault((growth.location, growth.reason), growth)
    return list(firsts.values())


def explained_blocks(context: Context) -> Column:
    """A mask of all the blocks that `leak` and `pinned_view` findings are about."""
    mask = np.zeros(len(context.trace.blocks), bool)
    mask[marks.survivors(context, context.trace.blocks)] = True
    for rows in context.once(_Results).leaked_rows:
        mask[rows] = True
    return mask


def too_few_steps(context: Context) -> str | None:
    """Why a run is too short to show that it has no leak. Its first step is taken for warm-up."""
    thresholds = context.options.of(Thresholds)
    steps = int(np.bincount(context.trace.steps.process).max(initial=0))
    if steps > thresholds.leak_min_steps or thresholds.leak_marks:
        return None
    needed = thresholds.leak_min_steps + 1
    return f"too few steps: it had {steps}, and a leak shows over {needed} or more"


def blind_spots(context: Context) -> dict[str, str]:
    trace, results = context.trace, context.once(_Results)
    if not trace.has_allocations:
        return dict.fromkeys(KINDS, "no allocations were recorded")
    spots = {}
    has_holders = "holders" in trace.features
    if not has_holders:
        spots["pinned_view"] = "only a recording made by opscope tells what holds a storage"
    why = too_few_steps(context)
    if why and not any(finding.kind == "leak" for finding in results.findings):
        if results.grows_briefly:
            spots["leak"] = f"memory grows, but the run has {why} (--leak-min-steps)"
        elif not has_holders:
            spots["leak"] = f"{why} (--leak-min-steps)"
    if problem := marks.problem(context):
        spots["leak"] = problem
    return spots
