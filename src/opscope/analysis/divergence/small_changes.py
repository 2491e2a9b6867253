"""Find a change that passes for rounding where it enters, by what it is or by what it becomes."""

from __future__ import annotations

import numpy as np

from opscope.analysis.divergence.causes import End, Explanation, describe
from opscope.analysis.divergence.flow import Flow
from opscope.analysis.divergence.pairs import Pairs
from opscope.analysis.divergence.results import Divergence
from opscope.log.codes import Role
from opscope.trace.lookup import backward_sites

MOST_CANDIDATES = 20_000
_RUINED, _AMPLIFIED = 0.1, 20  # a difference, and how many times that of the operator's inputs
_LEAST_AFTER, _VALUES_AFTER = 4, 256
_NARROW = ("float16", "bfloat16")


def small_change(pairs: Pairs, flow: Flow, judged: slice) -> Divergence | None:
    return (
        _extra_update(pairs, flow, judged)
        or _narrowed_weights(pairs, judged)
        or _lost_precision(pairs, flow, judged)
        or _stuck_total(pairs, judged)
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


def _narrowed_weights(pairs: Pairs, judged: slice) -> Divergence | None:
    """If the first bits differ because one run reloads its weights from a half type."""
    for pair in np.flatnonzero(pairs.differs[: judged.stop])[:1].tolist():
        inputs = [
            (pairs.a.read_value[read_a], pairs.b.read_value[read_b])
            for read_a, read_b in pairs.foreign_reads(pair)
        ]
        for values in [(pairs.in_a[pair], pairs.in_b[pair]), *inputs]:
            if min(values) < 0 or not pairs.a.step[values[0]] or not pairs.has_steps:
                continue
            a, b = (End(run, int(value)) for run, value in zip(pairs.runs, values, strict=True))
            types = {"A": _loaded_from(a), "B": _loaded_from(b)}
            for name, dtype in types.items():
                if dtype and not all(types.values()):
                    return describe("weights", a, b, 0, f"{name} loads them from {dtype}")
    return None


def _loaded_from(end: End) -> str:
    """The half type of what is copied into a wider parameter, if that is what its operator does."""
    run = end.run
    is_parameter = run.category(run.values.block[end.value]) == "parameter"
    if not is_parameter or run.name(end.op) != "aten::copy_":
        return ""
    dtypes = (run.trace.layouts[each].dtype for each in run.reads.layout[run.reads_of(end.op)])
    is_wide = run.layout(end.value).dtype not in _NARROW
    return next((dtype for dtype in dtypes if is_wide and dtype in _NARROW), "")


def _lost_precision(pairs: Pairs, flow: Flow, judged: slice) -> Divergence | None:
    """Rounding that one operator makes so large that the rest of the forward pass is wrong."""
    b, difference = pairs.b, pairs.difference
    step, is_float = b.step[pairs.in_b], np.isfinite(difference)
    is_forward = ~backward_sites(b.trace)[b.trace.ops.site[pairs.op_b]] & is_float
    is_forward &= (b.values.role[pairs.in_b] != Role.UPDATE) & ~pairs.reads_unwritten
    passed_on = np.where(pairs.is_origin, 0, _AMPLIFIED * pairs.input_difference)
    limit = np.maximum(np.maximum(pairs.tolerance, passed_on), _RUINED)
    candidates = is_forward & (difference > limit) & (b.elements[pairs.in_b] > 1)
    for pair in (judged.start + np.flatnonzero(candidates[judged]))[:MOST_CANDIDATES].tolist():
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


def _stuck_total(pairs: Pairs, judged: slice) -> Divergence | None:
    """A running sum in a half type that is far off, and too coarse to take its next term."""
    a, b = pairs.runs
    is_ruined = pairs.same_code & np.isfinite(pairs.difference) & (pairs.difference > _RUINED)
    is_ruined &= a.spacing[pairs.in_a] != b.spacing[pairs.in_b]
    for pair in (judged.start + np.flatnonzero(is_ruined[judged]))[:MOST_CANDIDATES].tolist():
        ends = End(a, int(pairs.in_a[pair])), End(b, int(pairs.in_b[pair]))
        for name, own, other in zip("AB", ends, ends[::-1], strict=True):
            dtype = own.run.layout(own.value).dtype
            if dtype in _NARROW and _repeats_itself(pairs, own) > _repeats_itself(pairs, other):
                detail = f"{name}'s total in {dtype} is too coarse to take another term"
                return describe("operator", *ends, 0, detail)
    return None


def _repeats_itself(pairs: Pairs, end: End) -> bool:
    """Whether it equals an input that the same code wrote."""
    run, code = end.run, pairs.code(end.run)
    inputs = run.read_value[run.reads_of(end.op)]
    earlier = inputs[(inputs >= 0) & (code[inputs] == code[end.value])]
    return bool((run.values.hash[earlier] == run.values.hash[end.value]).any())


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
