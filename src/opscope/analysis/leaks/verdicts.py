"""Decide for each cause of growth: a leak, a pinned view, growth worth advice, or none of them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from opscope.analysis.leaks.causes import Cause, Purpose, find_causes, is_useless
from opscope.analysis.leaks.harmless import why_harmless
from opscope.analysis.leaks.history import History
from opscope.analysis.leaks.holders import is_fed_by_user, store_frame
from opscope.analysis.timeline import Timeline
from opscope.log.codes import HELD_BY
from opscope.trace.model import NEVER, Trace

# Shares of the peak that unread memory must reach if it does not last, or an inner loop makes it.
_NOTABLE = 0.05
_LARGE = 0.25  # if it also holds no graph and costs the peak nothing
_SIZEABLE = 0.1  # for advice on memory that is read and then released
_NEAR_THE_PEAK = 0.9
_STEPS_TO_ADD_UP = 1024  # of the least rate, which slower growth must equal in all


class Verdict(NamedTuple):
    cause: Cause
    reason: str | None  # why it gets no finding


def verdicts(history: History) -> list[Verdict]:
    """For all growth that is fast enough to matter, the largest first."""
    found = []
    for cause in find_causes(history):
        if cause.graph and is_useless(history, cause.graph):
            found.append(Verdict(cause, None))
        elif cause.growths and _grows_enough(history, cause):
            if not cause.purpose and not cause.pinned and _is_one_calls_result(history, cause):
                cause.purpose = Purpose("a library gathers it as the result of one call")
            why_none = _why_no_advice if cause.purpose else _why_no_warning
            found.append(Verdict(cause, why_none(history, cause)))
    return _join_views(found)


def device_of(trace: Trace, cause: Cause) -> str | None:
    """None for a graph that holds no tensor."""
    return trace.strings[trace.blocks.device[cause.growths[0].rows[0]]] if cause.growths else None


def timeline_of(history: History, cause: Cause) -> Timeline:
    return history.context.timelines[device_of(history.trace, cause) or ""]


def lasts(history: History, cause: Cause) -> bool:
    """Whether it is still there at the last step."""
    growth, ends = cause.growths[0], history.step_ends
    return not len(ends) or growth.released_ns >= ends[-1]


def _grows_enough(history: History, cause: Cause) -> bool:
    """A trickle counts too, once a long run has made much of it."""
    if cause.pinned:
        return cause.bytes >= history.thresholds.pinned_view_min_bytes
    least = history.thresholds.leak_min_bytes
    if cause.rate >= least or _is_carried_graph(history, cause):
        return True
    added_up = cause.growths[0].across_steps and cause.bytes >= _STEPS_TO_ADD_UP * least
    return added_up and _is_notable(history, cause)


def _is_carried_graph(history: History, cause: Cause) -> bool:
    """A graph that is carried past one update after another is never meant."""
    return cause.in_graph and cause.growths[0].across_steps and not history.steps_are_guessed


def _is_near_the_peak(history: History, cause: Cause) -> bool:
    growth, timeline = cause.growths[0], timeline_of(history, cause)
    (highest,) = timeline.highest(np.array([growth.began_ns, growth.released_ns]))
    return bool(highest >= _NEAR_THE_PEAK * timeline.peak)


def _is_notable(history: History, cause: Cause) -> bool:
    costly = cause.in_graph or cause.pinned or _is_near_the_peak(history, cause)
    return cause.bytes >= (_NOTABLE if costly else _LARGE) * timeline_of(history, cause).peak


def _why_no_warning(history: History, cause: Cause) -> str | None:
    growth = cause.growths[0]
    stays = lasts(history, cause) or growth.remade
    unending = _is_carried_graph(history, cause) or (stays and growth.across_steps)
    if not (unending or _is_notable(history, cause)):
        return "it does not go on from step to step, and it adds little to the peak"
    if cause.pinned:
        return None
    return why_harmless(history, cause) if cause.holder or stays else "it is freed later"


def _why_no_advice(history: History, cause: Cause) -> str | None:
    assert cause.purpose
    growth, thresholds = cause.growths[0], history.thresholds
    if cause.in_graph:
        return "backward reads it"
    size = cause.bytes + _held_before_attach(history, cause)
    share = size / timeline_of(history, cause).peak
    # What is read at the end of each epoch and kept is as unending as what each step adds.
    unending = growth.across_steps or cause.purpose.reader.when == "at times"
    unending &= lasts(history, cause)
    large = share >= _SIZEABLE and _is_near_the_peak(history, cause)
    enough = size >= thresholds.growth_min_bytes and share >= thresholds.growth_min_share
    if not enough:
        return f"{cause.purpose.reason}, and it is small"
    if not (unending or large):
        return f"{cause.purpose.reason}, and it adds little to the peak"
    if growth.across_steps and growth.repeats > 1 + history.steps_are_guessed:
        return "it is emptied again and again"
    filled, released = np.searchsorted(history.step_ends, [growth.peak_ns, growth.released_ns])
    if not growth.across_steps and released - filled >= history.min_steps:
        return "it is filled once, before the steps that keep it"
    return why_harmless(history, cause)


def _held_before_attach(history: History, cause: Cause) -> int:
    """A few seconds add little to a container that has been growing for days."""
    if not (history.is_detached and cause.holder):
        return 0
    blocks = history.trace.blocks
    name = HELD_BY + "".join(cause.holder.path.partition("[*]")[:2])
    held = (blocks.category == history.trace.strings.find(name)) & (blocks.free_ns == NEVER)
    return int(blocks.size[held & (blocks.process == history.process)].sum())


def _is_one_calls_result(history: History, cause: Cause) -> bool:
    """What a library's loop gathers, such as the scores of `generate`, was asked for."""
    trace, growth, holder = history.trace, cause.growths[0], cause.holder
    if not holder or is_fed_by_user(holder) or holder.via != "reference" or cause.in_graph:
        return False
    if growth.across_steps and not history.steps_are_guessed:
        return False
    site = trace.sites[growth.site]
    if not site.library_location:
        return not growth.across_steps
    made = history.allocations_between(growth.began_ns, growth.peak_ns)
    return all(site.location in trace.sites[other].stack for other in np.flatnonzero(made))


def _join_views(found: list[Verdict]) -> list[Verdict]:
    """A view that holds a graph is fixed along with that leak."""
    reported = [cause for cause, reason in found if not reason and cause.store and cause.growths]
    leaks = {store_frame(cause.store): cause for cause in reported if cause.kind == "leak"}
    kept = []
    for cause, reason in found:
        leak = leaks.get(store_frame(cause.store)) if cause.pinned and not reason else None
        if leak and (leak.in_graph or leak.bytes > cause.bytes):
            leak.growths += cause.growths
        else:
            kept.append(Verdict(cause, reason))
    return kept


def grows_in_a_short_run(history: History) -> bool:
    """Whether some line kept memory from each of a few steps, as a leak would."""
    blocks, ends = history.trace.blocks, history.step_ends
    if not 2 <= len(ends) <= history.min_steps:
        return False
    kept = (blocks.alloc_ns >= 0) & (blocks.alloc_ns <= ends[-1]) & (blocks.free_ns > ends[-1])
    rows = np.flatnonzero(kept & (blocks.process == history.process))
    places = blocks.site[rows] * len(ends) + np.searchsorted(ends, blocks.alloc_ns[rows])
    sizes = np.bincount(places, blocks.size[rows], len(history.trace.sites) * len(ends))
    adds = sizes.reshape(-1, len(ends)) >= max(history.thresholds.leak_min_bytes, 1)
    return bool((adds.sum(axis=1) >= max(len(ends) - 1, 2)).any())
