"""Find the first difference between two runs that is more than rounding, and its cause.

A difference can enter in few ways: with data from outside, an argument, the random state, another
operator, or an operator that does not repeat itself. Everywhere else it is only passed on. So only
those places are held to a tolerance, and rounding that a long run amplifies is never blamed.
"""

from __future__ import annotations

import numpy as np

from opscope.analysis.divergence.causes import End, Explanation, describe
from opscope.analysis.divergence.distances import ALIKE, ordered_differences
from opscope.analysis.divergence.flow import Flow
from opscope.analysis.divergence.pairs import Pairs
from opscope.analysis.divergence.parts import divergence_of_parts
from opscope.analysis.divergence.results import Divergence
from opscope.analysis.divergence.run import FLOAT32_ROUNDING
from opscope.analysis.divergence.small_changes import MOST_CANDIDATES, small_change
from opscope.analysis.divergence.views import describe_view
from opscope.log.codes import Role

_NEXT_CANDIDATES = 4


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
    for nth, pair in enumerate(rows[:MOST_CANDIDATES], 1):
        tolerance = 0.0 if exact else pairs.tolerance_at(pair)
        if not (exact or _exceeds_rounding(pairs, pair, tolerance)):
            continue
        if not flow.matters(pair, tolerance):
            continue
        if not exact:
            if found := divergence_of_parts(pairs, flow, pair, tolerance):
                return found, True
            if not flow.matters(pair, tolerance):  # it began a split, whose parts add up
                continue
            pair = _surer_pair(pairs, flow, pair, rows[nth : nth + _NEXT_CANDIDATES])
        return Explanation(pairs, flow, pair, tolerance).divergence(), True
    return small_change(pairs, flow, judged), len(rows) <= MOST_CANDIDATES


def _surer_pair(pairs: Pairs, flow: Flow, pair: int, following: list[int]) -> int:
    """Unrelated values from different code may have been paired only because of their size."""
    if not pairs.same_code[pair] and ALIKE < pairs.difference[pair] < np.inf:
        for later in following:
            tolerance = pairs.tolerance_at(later)
            if tolerance < pairs.difference[later] < ALIKE and flow.matters(later, tolerance):
                return later
    return pair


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
    if _only_amplifies_casts(pairs, pair, tolerance):
        return False
    if any(_is_made_of_rounding(pairs, *reads) for reads in pairs.foreign_reads(pair)):
        return False
    # What is zero but for rounding differs by any amount.
    sides = (pairs.a, pairs.in_a[pair]), (pairs.b, pairs.in_b[pair])
    is_zero = any(run.has_cancelled(value) for run, value in sides)
    return not (is_zero and all(run.has_cancelled(value, nearly=True) for run, value in sides))


def _only_amplifies_casts(pairs: Pairs, pair: int, tolerance: float) -> bool:
    """Whether the same code reads inputs that differ only by a half type's rounding."""
    (a, b), reads = pairs.runs, pairs.foreign_reads(pair)
    if not (reads and pairs.same_code[pair] and pairs.rounding[pair] > FLOAT32_ROUNDING):
        return False
    return all(
        min(values := (a.read_value[read_a], b.read_value[read_b])) >= 0
        and describe_view(a, read_a) == describe_view(b, read_b)
        and ordered_differences(a, values[0], b, values[1]) <= min(tolerance, pairs.rounding[pair])
        for read_a, read_b in reads
    )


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
