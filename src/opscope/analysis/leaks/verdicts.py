"""Decide for each cause of growth: a leak, a pinned view, growth worth advice, or none of them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from opscope.analysis.leaks.causes import Cause, Purpose, find_causes, is_useless
from opscope.analysis.leaks.history import History
from opscope.analysis.leaks.holders import is_fed_by_user, store_frame
from opscope.analysis.timeline import Timeline
from opscope.common.paths import Owner, owner
from opscope.trace.model import Trace
from opscope.trace.sites import Frame

# Shares of the peak that unread memory must reach if it does not last, or an inner loop makes it.
_NOTABLE = 0.05
_LARGE = 0.25  # if it also holds no graph and costs the peak nothing
_SIZEABLE = 0.1  # for advice on memory that is read and then released
_NEAR_THE_PEAK = 0.9
_STEPS_TO_ADD_UP = 1024  # of the least rate, which slower growth must equal in all
_SCANNED_BY = 25  # live blocks, at which even a loop of one line has had its holder sought
_LOADERS = {"load_state_dict", "from_pretrained", "_load"}  # functions of libraries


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
    return _why_harmless(history, cause) if cause.holder or stays else "it is freed later"


def _why_no_advice(history: History, cause: Cause) -> str | None:
    assert cause.purpose
    growth, thresholds = cause.growths[0], history.thresholds
    if cause.in_graph:
        return "backward reads it"
    share = cause.bytes / timeline_of(history, cause).peak
    # What is read at the end of each epoch and kept is as unending as what each step adds.
    unending = growth.across_steps or cause.purpose.reader.when == "at times"
    unending &= lasts(history, cause)
    large = share >= _SIZEABLE and _is_near_the_peak(history, cause)
    enough = cause.bytes >= thresholds.growth_min_bytes and share >= thresholds.growth_min_share
    if not enough:
        return f"{cause.purpose.reason}, and it is small"
    if not (unending or large):
        return f"{cause.purpose.reason}, and it adds little to the peak"
    if growth.across_steps and growth.repeats > 1 + history.steps_are_guessed:
        return "it is emptied again and again"
    filled, released = np.searchsorted(history.step_ends, [growth.peak_ns, growth.released_ns])
    if not growth.across_steps and released - filled >= history.min_steps:
        return "it is filled once, before the steps that keep it"
    return _why_harmless(history, cause)


def _why_harmless(history: History, cause: Cause) -> str | None:
    return next((why for applies, why in _HARMLESS.items() if applies(history, cause)), None)


def _serves_models_in_use(history: History, cause: Cause) -> bool:
    """Gradients and optimizer state belong to parameters, which here do not grow in number."""
    trace = history.trace
    if cause.growths[0].resized:
        return False
    kinds = {trace.strings[trace.blocks.category[growth.rows[0]]] for growth in cause.growths}
    from_backward = all(trace.sites[growth.site].node for growth in cause.growths)
    are_grads = all(holder.path.endswith(".grad") for _, holder in cause.holders)
    gradients = bool(cause.holders) and are_grads and (from_backward or kinds == {"gradient"})
    return kinds == {"optimizer_state"} or gradients


def _has_too_little_evidence(history: History, cause: Cause) -> bool:
    """No holder, no uses and only guessed steps: the loop must be long, and the last one."""
    growth = cause.growths[0]
    uses_unknown = "holders" in history.trace.features and not history.sees_uses
    if cause.holder or not (uses_unknown and history.steps_are_guessed):
        return False
    if growth.additions < _SCANNED_BY:
        return True
    during = history.allocations_between(growth.began_ns, growth.peak_ns)
    after = history.allocations_between(growth.peak_ns, growth.released_ns)
    return int(after[during == 0].sum()) >= growth.additions


def _is_local_to_a_module(history: History, cause: Cause) -> bool:
    holder = cause.holder
    if not (holder and holder.function == "forward" and holder.via == "reference"):
        return False
    stack = history.trace.sites[cause.growths[0].site].stack
    called_by_torch = any(frame.function == "_call_impl" for frame in stack)
    return called_by_torch or any(history.trace.sites[g.site].module for g in cause.growths)


def _awaits_backward(history: History, cause: Cause) -> bool:
    """A graph that backward goes through may hold more than it reads."""
    trace, growth = history.trace, cause.growths[0]
    grown, released = np.searchsorted(history.step_ends, [growth.peak_ns, growth.released_ns])
    if not cause.in_graph or (released - grown >= 2 and not history.steps_are_guessed):
        return False
    stacks = {trace.sites[one.site].stack for one in cause.growths}
    through = np.array([bool(site.node) and site.forward in stacks for site in trace.sites])
    if not through.any():
        return False
    spans = (growth.began_ns, growth.peak_ns), (growth.peak_ns, growth.released_ns)
    during, after = (history.allocations_between(*span)[through] for span in spans)
    return bool(after.any() and not (growth.across_steps and during.any()))


def _builds_something_bounded(history: History, cause: Cause) -> bool:
    """An inner loop that only copies, loads or builds, or that is part of every step."""
    growth, holder = cause.growths[0], cause.holder
    if growth.across_steps or cause.in_graph or (holder and holder.via == "cycle"):
        return False
    site = history.trace.sites[growth.site]
    if growth.additions < 2 * history.min_steps or any(map(_sets_up, site.stack)):
        return True
    recurs = 2 * growth.repeats >= max(len(history.step_ends), history.min_steps)
    if recurs and not history.steps_are_guessed:
        return True
    if cause.purpose and (site.module or growth.resized):
        return False  # a model's outputs, which could be reduced first
    if cause.store and cause.store.how == "gather":
        return True
    made = history.allocations_between(growth.began_ns, growth.peak_ns)
    runs_a_model = any(history.trace.sites[other].module for other in np.flatnonzero(made))
    if holder and site.library_location and not (runs_a_model or is_fed_by_user(holder)):
        return True  # a library's own working list, which the user cannot shorten
    own = made[list({one.site for one in cause.growths})]
    return int(made.sum() - own.sum()) < growth.additions - 1


def _sets_up(frame: Frame) -> bool:
    if frame.function in ("__init__", "__deepcopy__"):
        return "/multiprocessing/" not in frame.file  # a forked child runs under Popen's
    return frame.function in _LOADERS and owner(frame.file) != Owner.USER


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


def _has_levelled_off(history: History, cause: Cause) -> bool:
    """Whether the loop that fed it went on without making it larger."""
    growth = cause.growths[0]
    visible_ns = max(growth.began_ns, history.trace.processes[history.process].detail_from_ns)
    if visible_ns >= growth.peak_ns:  # that part of the log was dropped
        steps_after = (history.step_ends > growth.peak_ns).sum()
        return not len(history.step_ends) or bool(steps_after >= history.min_steps)
    during = history.allocations_between(visible_ns, growth.peak_ns)
    after = history.allocations_between(growth.peak_ns, growth.released_ns)
    visible = (growth.peak_ns - visible_ns) / (growth.peak_ns - growth.began_ns)
    loop = 2 * during >= max((growth.additions - 1) * visible, 1)
    if not loop.any():
        return False
    went_on = float(np.median(after[loop] / during[loop])) * visible
    return went_on > max(0.25, 2.5 / (growth.additions - 1))


_HARMLESS = {
    _serves_models_in_use: "it is the gradients or the optimizer's state of a model",
    _has_too_little_evidence: "the loop is short, and neither its uses nor its holder are known",
    _is_local_to_a_module: "it lasts for one call of a module",
    _awaits_backward: "backward goes through its graph",
    _builds_something_bounded: "a loop builds it, and ends",
    _has_levelled_off: "it has levelled off",
}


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
