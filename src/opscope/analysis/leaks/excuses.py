"""The reasons for which memory may grow without being a leak."""

from __future__ import annotations

import numpy as np

from opscope.analysis.leaks import graphs
from opscope.analysis.leaks.cause import Cause
from opscope.analysis.leaks.notes import Holder
from opscope.analysis.leaks.piles import SLICE, Pile
from opscope.analysis.leaks.subject import Subject
from opscope.analysis.leaks.use import Uses
from opscope.trace.table import Column

# Shares of the peak that a pile must reach if it does not last, or if an inner loop makes it.
_NOTABLE = 0.05
_NOTABLE_BELOW_THE_PEAK = 0.25  # if it also holds no graph, and costs the peak nothing
_NEAR_THE_PEAK = 0.9
# How far back in a pile a later line must read, to show that it was gathered for that line.
_REACH = 0.45
_REACH_IF_NOT_A_TAIL = 0.1  # where the source says `samples[burn_in:]`, and not `history[-5:]`
_STEPS_TO_ADD_UP = 1024  # of the least rate, which a slower pile must equal in all
_SCANNED_BY = 25  # live blocks, at which even a loop of one line has had its holder sought
_SETUP = {"__init__", "__deepcopy__", "load_state_dict", "from_pretrained", "_load"}


def is_used(
    subject: Subject, uses: Uses, pile: Pile, holder: Holder | None, swelling: bool = False
) -> bool:
    if holder and holder.via in ("hook", "cycle") and not swelling:
        return False
    if holder and not holder.in_graph:
        if holder.bounded or holder.exported:
            return True
        # No operator shows what NumPy reads, or what a running program has yet to do.
        blind = holder.in_array or subject.is_running or not subject.sees_uses
        if blind and holder.via == "reference" and (holder.read or not holder.is_fed_by_user):
            return True
    if not holder and subject.steps_are_guessed and uses.are_wrapped(pile):
        return True  # no operator shows their use, and no holder speaks against it
    if swelling:
        return uses.used_elsewhere(pile.rows, pile.site)
    enough = _REACH_IF_NOT_A_TAIL if holder and holder.read else _REACH
    return uses.needed(pile) or uses.reach_afterwards(pile) >= enough


def is_reportable(subject: Subject, cause: Cause) -> bool:
    if cause.growth and graphs.is_useless(subject, cause.holder, cause.growth):
        return True
    options, ends = subject.thresholds, subject.step_ends
    pile, holder = cause.piles[0], cause.holder
    lasts = not len(ends) or pile.released_ns >= ends[-1] or pile.remade
    # A graph that is carried past one update after another is never meant.
    carried = cause.in_graph and pile.across_steps and not subject.steps_are_guessed
    if not (carried or (lasts and pile.across_steps) or _is_notable(subject, cause)):
        return False
    if cause.pin:
        return cause.bytes >= options.pinned_view_min_bytes
    if not (carried or _grows_enough(subject, cause)) or not (holder or lasts):
        return False
    return not any(excuse(subject, cause) for excuse in _EXCUSES)


def _grows_enough(subject: Subject, cause: Cause) -> bool:
    """A trickle counts too, once a long run has made much of it."""
    least = subject.thresholds.leak_min_bytes
    added_up = cause.piles[0].across_steps and cause.bytes >= _STEPS_TO_ADD_UP * least
    return cause.rate >= least or (added_up and _is_notable(subject, cause))


def _is_notable(subject: Subject, cause: Cause) -> bool:
    trace, pile = subject.trace, cause.piles[0]
    timeline = subject.study.timelines[trace.strings[trace.blocks.device[pile.rows[0]]]]
    (highest,) = timeline.highest(np.array([pile.began_ns, pile.released_ns]))
    harmless = not (cause.in_graph or cause.pin) and highest < _NEAR_THE_PEAK * timeline.peak
    return cause.bytes >= (_NOTABLE_BELOW_THE_PEAK if harmless else _NOTABLE) * timeline.peak


def _serves_models_in_use(subject: Subject, cause: Cause) -> bool:
    """Gradients and optimizer state belong to parameters, which here do not pile up."""
    blocks, strings = subject.trace.blocks, subject.trace.strings
    kinds = {strings[blocks.category[pile.rows[0]]] for pile in cause.piles}
    grads = all(holder.path.endswith(".grad") for _, holder in cause.holders)
    return kinds == {"optimizer_state"} or (bool(cause.holders) and grads)


def _has_too_little_evidence(subject: Subject, cause: Cause) -> bool:
    """No holder, no uses and only guessed steps: the loop must be long, and the last one."""
    pile, blind = cause.piles[0], subject.trace.format == "opscope" and not subject.sees_uses
    if cause.holder or not (blind and subject.steps_are_guessed):
        return False
    if pile.additions < _SCANNED_BY:
        return True
    during = _allocations_between(subject, pile.began_ns, pile.peak_ns)
    after = _allocations_between(subject, pile.peak_ns, pile.released_ns)
    return int(after[during == 0].sum()) >= pile.additions


def _is_local_to_forward(subject: Subject, cause: Cause) -> bool:
    holder = cause.holder
    return bool(holder and holder.function == "forward" and holder.via == "reference")


def _awaits_backward(subject: Subject, cause: Cause) -> bool:
    """A graph that backward goes through may hold more than it reads."""
    trace, pile = subject.trace, cause.piles[0]
    grown, released = np.searchsorted(subject.step_ends, [pile.peak_ns, pile.released_ns])
    if not cause.in_graph or (released - grown >= 2 and not subject.steps_are_guessed):
        return False
    stacks = {trace.sites[one.site].stack for one in cause.piles}
    through = np.array([bool(site.node) and site.forward in stacks for site in trace.sites])
    if not through.any():
        return False
    spans = (pile.began_ns, pile.peak_ns), (pile.peak_ns, pile.released_ns)
    during, after = (_allocations_between(subject, *span)[through] for span in spans)
    return bool(after.any() and not (pile.across_steps and during.any()))


def _builds_something_bounded(subject: Subject, cause: Cause) -> bool:
    """An inner loop that only copies, loads or builds, or that is part of every step."""
    pile, holder = cause.piles[0], cause.holder
    if pile.across_steps or cause.in_graph or (holder and holder.via == "cycle"):
        return False
    if pile.additions < 2 * subject.min_steps or (cause.store and cause.store.how == "gather"):
        return True
    if any(frame.function in _SETUP for frame in subject.trace.sites[pile.site].stack):
        return True
    recurs = 2 * pile.repeats >= max(len(subject.step_ends), subject.min_steps)
    if recurs and not subject.steps_are_guessed:
        return True
    other_work = _allocations_between(subject, pile.began_ns, pile.peak_ns)
    other_work[[one.site for one in cause.piles]] = 0
    return int(other_work.sum()) < pile.additions - 1


def _is_one_calls_result(subject: Subject, cause: Cause) -> bool:
    """What a library's loop gathers, such as the scores of `generate`, was asked for."""
    trace, pile, holder = subject.trace, cause.piles[0], cause.holder
    if not holder or holder.is_fed_by_user or holder.via != "reference" or cause.in_graph:
        return False
    if pile.across_steps and not subject.steps_are_guessed:
        return False
    site = trace.sites[pile.site]
    if not site.library_location:
        return not pile.across_steps
    made = _allocations_between(subject, pile.began_ns, pile.peak_ns)
    return all(site.location in trace.sites[other].stack for other in np.flatnonzero(made))


def _allocations_between(subject: Subject, begin_ns: int, end_ns: int) -> Column:
    """How many each site made."""
    blocks, counts = subject.trace.blocks, np.zeros(len(subject.trace.sites), np.int64)
    for start in range(0, len(blocks), SLICE):
        part = slice(start, start + SLICE)
        alloc = blocks.alloc_ns[part]
        inside = (begin_ns < alloc) & (alloc <= end_ns) & (blocks.process[part] == subject.process)
        counts += np.bincount(blocks.site[part][inside], minlength=len(counts))
    return counts


def _has_levelled_off(subject: Subject, cause: Cause) -> bool:
    """Whether the loop that fed the pile went on without making it larger."""
    pile = cause.piles[0]
    visible_ns = max(pile.began_ns, subject.trace.processes[subject.process].detail_from_ns)
    if visible_ns >= pile.peak_ns:
        return True
    during = _allocations_between(subject, visible_ns, pile.peak_ns)
    after = _allocations_between(subject, pile.peak_ns, pile.released_ns)
    visible = (pile.peak_ns - visible_ns) / (pile.peak_ns - pile.began_ns)
    loop = 2 * during >= max((pile.additions - 1) * visible, 1)
    if not loop.any():
        return False
    went_on = float(np.median(after[loop] / during[loop])) * visible
    return went_on > max(0.25, 2.5 / (pile.additions - 1))


_EXCUSES = (
    _serves_models_in_use,
    _has_too_little_evidence,
    _is_local_to_forward,
    _awaits_backward,
    _builds_something_bounded,
    _is_one_calls_result,
    _has_levelled_off,
)
