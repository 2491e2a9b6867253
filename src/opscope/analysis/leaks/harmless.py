"""The kinds of growth that are meant, each with the reason why it gets no finding."""

from __future__ import annotations

import numpy as np

from opscope.analysis.leaks.causes import Cause
from opscope.analysis.leaks.history import History
from opscope.analysis.leaks.holders import is_fed_by_user
from opscope.common.paths import Owner, owner
from opscope.trace.sites import Frame

_SCANNED_BY = 25  # live blocks, at which even a loop of one line has had its holder sought
_LOADERS = {"load_state_dict", "from_pretrained", "_load"}  # functions of libraries


def why_harmless(history: History, cause: Cause) -> str | None:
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
    if cause.holder or not ((uses_unknown or history.is_detached) and history.steps_are_guessed):
        return False
    # Whatever consumes a generator is out of the scan's sight, and may have had more to take.
    functions = {frame.function for frame in history.trace.sites[growth.site].stack}
    if growth.additions < _SCANNED_BY or (history.is_detached and "<genexpr>" in functions):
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
