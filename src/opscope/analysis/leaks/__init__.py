"""Memory that piles up and is not used, and small views that keep large storages alive."""

from __future__ import annotations

from weakref import WeakKeyDictionary

import numpy as np

from opscope.analysis.leaks import marks
from opscope.analysis.leaks.cause import Cause
from opscope.analysis.leaks.gathering import find_causes
from opscope.analysis.leaks.thresholds import Thresholds
from opscope.analysis.leaks.wording import to_finding
from opscope.analysis.results import Finding, fold
from opscope.analysis.study import Study
from opscope.trace.table import Column

__all__ = ["KINDS", "Thresholds", "blind_spots", "explained_blocks", "find"]

KINDS = ("leak", "pinned_view")

# The advice on waste asks for the same causes, in order to leave their blocks out.
_causes: WeakKeyDictionary[Study, list[Cause]] = WeakKeyDictionary()


def _causes_of(study: Study) -> list[Cause]:
    if study not in _causes:
        processes = range(len(study.trace.processes))
        found = [cause for process in processes for cause in find_causes(study, process)]
        _causes[study] = sorted(found, key=lambda cause: -cause.bytes)
    return _causes[study]


def find(study: Study) -> list[Finding]:
    found = [to_finding(study.trace, cause) for cause in _causes_of(study)]
    return fold(found, lambda f: (f.kind, f.location or id(f))) + marks.find(study)


def explained_blocks(study: Study) -> Column:
    """A mask of all the blocks that `leak` and `pinned_view` findings are about."""
    mask = np.zeros(len(study.trace.blocks), bool)
    for cause in _causes_of(study):
        mask[cause.rows] = True
    mask[marks.survivors(study, study.trace.blocks)] = True
    return mask


def blind_spots(study: Study) -> dict[str, str]:
    trace, least = study.trace, study.options.of(Thresholds).leak_min_steps
    if "allocations" not in trace.features and not len(trace.blocks):
        return dict.fromkeys(KINDS, "no allocations were recorded")
    spots = {}
    if trace.format != "opscope":
        spots["pinned_view"] = "only a recording made by opscope tells what holds a storage"
        if (
            np.bincount(trace.steps.process).max(initial=0) < least
            and not study.options.of(Thresholds).leak_marks
        ):
            spots["leak"] = f"it has fewer than {least} steps (--leak-min-steps)"
    if problem := marks.problem(study):
        spots["leak"] = problem
    return spots
