"""Find the first difference between two runs that is more than rounding, and its cause.

A difference can enter in few ways: with data from outside, an argument, the random state, another
operator, or an operator that does not repeat itself. Everywhere else it is only passed on. So only
those places are held to a tolerance, and rounding that a long run amplifies is never blamed.
"""

from __future__ import annotations

import numpy as np

from opscope.analysis.divergence.causes import End, Explanation, describe
from opscope.analysis.divergence.flow import Flow
from opscope.analysis.divergence.pairs import Pairs
from opscope.analysis.divergence.results import Divergence
from opscope.analysis.divergence.run import FLOAT32_ROUNDING
from opscope.log.codes import Role
from opscope.trace.lookup import backward_sites

_MOST_CANDIDATES = 20_000
_RUINED, _AMPLIFIED = 0.1, 20  # a difference, and how many times that of the operator's inputs
_LEAST_AFTER, _VALUES_AFTER = 4, 256
_NARROW = ("float16", "bfloat16")


def unrelated(pairs: Pairs) -> Divergence | None:
    """For two runs of which nothing could be paired."""
    a, b = pairs.a, pairs.b
    if pairs.has_steps or not len(a.results) or not len(b.results):
        return None
    ends = End(a, int(a.results[0])), End(b, int(b.results[0]))
    return describe("operator", *ends, 0, "the two have no operator in common")


def first_divergence(pairs: Pairs, judged: slice, exact: bool) -> tuple[Divergence | None, bool]:
    """Also gives whether every candidate was looked into."""
    a, b, flow = pairs.a, pairs.b, Flow(pairs)
    candidates = pairs.is_origin
    if not exact:
        other_arguments = a.argument_hashes[pairs.op_a] != b.argument_hashes[pairs.op_b]
        other_data = pairs.entry_difference > FLOAT32_ROUNDING
        is_large = pairs.difference > pairs.tolerance
        candidates = candidates & (is_large | other_arguments | other_data) | pairs.turns_nonfinite
    rows = (judged.start + np.flatnonzero(candidates[judged])).tolist()
    for pair in rows[:_MOST_CANDIDATES]:
        tolerance = 0.0 if exact else pairs.tolerance_at(pair)
        if (exact or _exceeds_rounding(pairs, pair, tolerance)) and flow.matters(pair, tolerance):
            return Explanation(pairs, flow, pair, tolerance).divergence(), True
    found = _extra_update(pairs, flow, judged) or _lost_precision(pairs, flow, judged)
    return found, len(rows) <= _MOST_CANDIDATES


def _exceeds_rounding(pairs: Pairs, pair: int, tolerance: float) -> bool:
    if pairs.entry_difference[pair] > tolerance or pairs.turns_nonfinite[pair]:
        return True
    changed = pairs.changed_arguments(pair)
    if changed and pairs.same_code[pair] and not pairs.has_foreign_input[pair]:
        return True
    if pairs.difference[pair] <= tolerance or pairs.reads_unwritten[pair]:
        return False
    if not changed and not pairs.has_foreign_input[pair] and pairs.inherits[pair]:
        return False  # its arguments differ by rounding alone
    if changed:
        return True
    if any(_is_made_of_rounding(pairs, *reads) for reads in pairs.foreign_reads(pair)):
        return False
    # What is zero but for rounding differs by any amount.
    sides = (pairs.a, pairs.in_a[pair]), (pairs.b, pairs.in_b[pair])
    is_zero = any(run.has_cancelled(value) for run, value in sides)
    return not (is_zero and all(run.has_cancelled(value, nearly=True) for run, value in sides))


def _is_made_of_rounding(pairs: Pairs, read_a: int, read_b: int) -> bool:
    """Of two inputs. Adam makes whole steps out of a gradient that is zero but for rounding."""
    values = pairs.a.read_value[read_a], pairs.b.read_value[read_b]
    if min(values) < 0:
        return False
    if any(run.has_cancelled(value) for run, value in zip(pairs.runs, values, strict=True)):
        return True
    return all(
        run.values.role[value] == Role.UPDATE
        and any(map(run.has_cancelled, run.sources(value, alike=True)))
        for run, value in zip(pairs.runs, values, strict=True)
    )


def _extra_update(pairs: Pairs, flow: Flow, judged: slice) -> Divergence | None:
    """If the first bits differ because only one run changed a parameter, as weight decay does."""
    for pair in np.flatnonzero(pairs.differs[: judged.stop])[:1].tolist():
        for reads in pairs.foreign_reads(pair):
            a, b = (End(run, run.read_value[x]) for run, x in zip(pairs.runs, reads, strict=True))
            if min(a.value, b.value) >= 0 and (_only_updates(a, b) or _only_updates(b, a)):
                return Explanation(pairs, flow, pair, 0).divergence()
    return None


def _only_updates(own: End, other: End) -> bool:
    """Whether it is the other's value, after an update in place that reads nothing else."""
    run = own.run
    inputs = run.values.hash[run.read_value[run.reads_of(own.op)]].tolist()
    is_parameter = run.category(run.values.block[own.value]) == "parameter"
    is_update = run.values.role[own.value] == Role.UPDATE
    return is_parameter and is_update and inputs == [other.run.values.hash[other.value]]


def _lost_precision(pairs: Pairs, flow: Flow, judged: slice) -> Divergence | None:
    """Rounding that one operator makes so large that the rest of the forward pass is wrong."""
    b, difference = pairs.b, pairs.difference
    step, is_float = b.step[pairs.in_b], np.isfinite(difference)
    is_forward = ~backward_sites(b.trace)[b.trace.ops.site[pairs.op_b]] & is_float
    is_forward &= (b.values.role[pairs.in_b] != Role.UPDATE) & ~pairs.reads_unwritten
    passed_on = np.where(pairs.is_origin, 0, _AMPLIFIED * pairs.input_difference)
    limit = np.maximum(np.maximum(pairs.tolerance, passed_on), _RUINED)
    candidates = is_forward & (difference > limit) & (b.elements[pairs.in_b] > 1)
    for pair in (judged.start + np.flatnonzero(candidates[judged]))[:_MOST_CANDIDATES].tolist():
        after = slice(pair + 1, pair + _VALUES_AFTER)
        later = difference[after][is_forward[after] & (step[after] == step[pair])]
        if len(later) < _LEAST_AFTER or np.median(later) < _RUINED:
            continue
        if pairs.same_code[pair] and b.has_cancelled(
            pairs.in_b[pair], nearly=True
        ):  # it measures an error
            continue
        if flow.matters(pair, tolerance := pairs.tolerance_at(pair)):
            if pairs.is_origin[pair]:
                return Explanation(pairs, flow, pair, tolerance).divergence()
            return _blame_rounding(pairs, pair, tolerance)
    return None


def _blame_rounding(pairs: Pairs, pair: int, tolerance: float) -> Divergence:
    """At the nearest value of a narrow type, if only one run has one."""
    ends = End(pairs.a, int(pairs.in_a[pair])), End(pairs.b, int(pairs.in_b[pair]))
    narrow = [
        next((x for x in end.run.sources(end.value) if end.run.layout(x).dtype in _NARROW), None)
        for end in ends
    ]
    what = "rounding"
    for name, end, value in zip("AB", ends, narrow, strict=True):
        if value is not None and None in narrow:
            end.site = end.run.site(end.run.values.op[value])
            what = f"{name}'s rounding to {end.run.layout(value).dtype}"
    detail = f"{what} becomes a large error in {pairs.b.name(ends[1].op)}"
    return describe("operator", *ends, tolerance, detail)
