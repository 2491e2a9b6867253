"""Find the first difference between two runs that is more than rounding, and its cause.

A difference can enter in few ways: with data from outside, an argument, the random state, another
operator, or an operator that does not repeat itself. Everywhere else it is only passed on. So only
those places are held to a tolerance, and rounding that a long run amplifies is never blamed.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from opscope.analysis.divergence.pairs import FLOAT32_ROUNDING, Pairs, rounding
from opscope.analysis.divergence.results import Divergence
from opscope.analysis.divergence.run import RANDOM_STATE, Run, differences
from opscope.analysis.results import place
from opscope.log.codes import Role
from opscope.trace.sites import Site
from opscope.trace.table import Column

_MOST_CANDIDATES = 20_000
_MOST_FOLLOWED = 300  # values downstream of a candidate
_NEAR = 4096  # values on either side in which a twin is sought, where there are no steps
_CANCELLED = 1 / 8  # of the rounding of its inputs: a smaller result is all rounding
_SAME_NUMBER = 1e-6
_TESTS = ("aten::is_nonzero", "aten::equal", "aten::allclose")
_MOVES = ("aten::copy_", "aten::to", "aten::_to_copy", "aten::clone", "aten::contiguous")


def unrelated(pairs: Pairs) -> Divergence | None:
    """For two runs of which nothing could be paired."""
    a, b = pairs.a, pairs.b
    if pairs.has_steps or not len(a.results) or not len(b.results):
        return None
    ends = _End(a, int(a.results[0])), _End(b, int(b.results[0]))
    return _describe("operator", *ends, 0, "the two have no operator in common")


def first_divergence(pairs: Pairs, judged: slice, exact: bool) -> tuple[Divergence | None, bool]:
    """Also gives whether every candidate was looked into."""
    a, b = pairs.a, pairs.b
    candidates = pairs.is_origin
    if not exact:
        other_arguments = a.argument_hashes[pairs.op_a] != b.argument_hashes[pairs.op_b]
        other_data = pairs.entry_difference > FLOAT32_ROUNDING
        is_large = pairs.difference > pairs.tolerance
        candidates = candidates & (is_large | other_arguments | other_data)
    rows = (judged.start + np.flatnonzero(candidates[judged])).tolist()
    for pair in rows[:_MOST_CANDIDATES]:
        tolerance = 0.0 if exact else pairs.tolerance_at(pair)
        if (exact or _exceeds_rounding(pairs, pair, tolerance)) and _matters(
            pairs, pair, tolerance
        ):
            return _explain(pairs, pair, tolerance), True
    return None, len(rows) <= _MOST_CANDIDATES


def _exceeds_rounding(pairs: Pairs, pair: int, tolerance: float) -> bool:
    if pairs.entry_difference[pair] > tolerance:
        return True
    changed = _changed_arguments(pairs, pair)
    if changed and pairs.same_code[pair] and not pairs.has_foreign_input[pair]:
        return True
    if pairs.difference[pair] <= tolerance or pairs.reads_unwritten[pair]:
        return False
    if not changed and not pairs.has_foreign_input[pair] and pairs.inherits[pair]:
        return False  # its arguments differ by rounding alone
    if changed or _has_cancelled(pairs.a, pairs.in_a[pair]) != _has_cancelled(
        pairs.b, pairs.in_b[pair]
    ):
        return True
    # What is zero but for rounding, as a bias's gradient can be, differs by any amount.
    values = [(pairs.a, pairs.in_a[pair])]
    for read_a, read_b in pairs.foreign_reads(pair):
        values += [(pairs.a, pairs.a.read_value[read_a]), (pairs.b, pairs.b.read_value[read_b])]
    return not any(value >= 0 and _has_cancelled(run, value) for run, value in values)


def _has_cancelled(run: Run, value: int) -> bool:
    if run.is_entry[value] or run.is_integer[value] or not run.values.norm[value]:
        return False
    inputs = run.read_value[run.reads_of(run.values.op[value])]
    inputs = inputs[(inputs >= 0) & ~run.is_integer[inputs]]
    limit = run.values.norm[inputs] * rounding(run.spacing[inputs]) * _CANCELLED
    return bool(run.values.norm[value] <= limit.max(initial=0))


def _changed_arguments(pairs: Pairs, pair: int) -> list[str]:
    """One that the program computed from its values may differ by their rounding."""
    in_a, in_b = pairs.a.arguments(pairs.op_a[pair]), pairs.b.arguments(pairs.op_b[pair])
    changed = []
    for name in in_a | in_b:
        first, second = in_a.get(name), in_b.get(name)
        if first and second and first[0] == second[0]:
            continue
        if first and second and first[1] and second[1]:
            typed_in = all(
                math.isclose(float(f"{x:.3g}"), x, rel_tol=2e-7) for x in (first[1], second[1])
            )
            noise = _SAME_NUMBER if typed_in else max(_SAME_NUMBER, pairs.noise_at(pair))
            is_count = first[1] == second[1] and first[1].is_integer()  # as a permuted list is
            if math.isclose(first[1], second[1], rel_tol=noise) and not is_count:
                continue
        changed.append(name)
    return changed


def _matters(pairs: Pairs, pair: int, tolerance: float) -> bool:
    """Not if the two were paired by mistake, or if either is never used."""
    sides = (pairs.a, int(pairs.in_a[pair])), (pairs.b, int(pairs.in_b[pair]))
    twins = [_twins(pairs, pair, run, value, tolerance) for run, value in sides]
    if pairs.difference[pair] > tolerance:
        if not pairs.same_code[pair] and any(map(len, twins)):
            return False
        code = pairs.code(pairs.b)[pairs.in_b[pair]]
        others = zip((pairs.b, pairs.a), twins, strict=True)
        if all(map(len, twins)) or any(
            (pairs.code(run)[rows] == code).any() for run, rows in others
        ):
            return False
    return all(_flows_on(pairs, pair, run, value, tolerance) for run, value in sides)


def _twins(pairs: Pairs, pair: int, run: Run, value: int, tolerance: float) -> Column:
    """The other run's values that equal this one, at about the same point."""
    other, at = (pairs.b, pairs.in_b[pair]) if run is pairs.a else (pairs.a, pairs.in_a[pair])
    if pairs.has_steps:
        step = (
            other.step[at]
            + run.step[value]
            - run.step[(pairs.in_a, pairs.in_b)[run is pairs.b][pair]]
        )
        rows = np.arange(*np.searchsorted(other.step, [step, step + 1]))
        if pairs.step_offset:  # a resumed run sets itself up again
            rows = np.append(np.arange(np.searchsorted(other.step, other.step[0], "right")), rows)
    else:
        rows = np.arange(max(at - _NEAR, 0), min(at + _NEAR, len(other.values)))
    rows = rows[other.elements[rows] == run.elements[value]]
    # Among many single numbers, some are close by chance.
    tolerance = min(tolerance, 1e-3 if run.elements[value] == 1 else 0.1)
    return rows[differences(run, value, other, rows) <= tolerance]


def _flows_on(pairs: Pairs, pair: int, run: Run, start: int, tolerance: float) -> bool:
    """Whether the value reaches a result of the program.

    It does not if it is overwritten first. Nor, where the code differs, if all that is made from it
    agrees with the other run again: it was then a step on another way to the same result.
    """
    waiting, seen = deque([start]), {start}
    while waiting and len(seen) < _MOST_FOLLOWED:
        value = waiting.popleft()
        heals = value != start and not pairs.same_code[pair]
        if heals and len(_twins(pairs, pair, run, value, tolerance)):
            continue
        readers, overwritten = run.readers(value)
        is_drawn = RANDOM_STATE in run.arguments(run.values.op[start])
        block = run.values.block[value]
        discarded = is_drawn and block >= 0 and run.trace.blocks.free_ns[block] <= run.time_ns[-1]
        if not readers and not overwritten and not discarded:
            return True
        for op in (op for op in readers if not _only_decides(run, op, value)):
            results = list(run.results_of(op))
            if not results:  # as a collective, or a copy to a device
                return True
            waiting += [result for result in results if result not in seen]
            seen.update(results)
    return bool(waiting)


def _only_decides(run: Run, op: int, value: int) -> bool:
    """A branch that goes another way shows in the values after it, if it matters."""
    is_flag = run.trace.layouts[run.values.layout[value]].dtype == "bool"
    return run.name(op) in _TESTS or (is_flag and run.name(op) == "aten::item")


@dataclass
class _End:
    """The value that one run is blamed at."""

    run: Run
    value: int
    op: int = -1
    site: Site | None = None

    def __post_init__(self) -> None:
        self.op = int(self.run.values.op[self.value]) if self.op < 0 else self.op
        self.site = self.site or self.run.site(self.op)


def _explain(pairs: Pairs, pair: int, tolerance: float) -> Divergence:
    a, b = pairs.a, pairs.b
    ends = _End(a, int(pairs.in_a[pair])), _End(b, int(pairs.in_b[pair]))
    if found := _explain_by_input(pairs, pair, tolerance):
        return found
    changed = _changed_arguments(pairs, pair) or [
        name
        for name, argument in b.arguments(ends[1].op).items()
        if argument != a.arguments(ends[0].op).get(name)
    ]
    if a.name(ends[0].op) != b.name(ends[1].op):
        return _describe("operator", *ends, tolerance)
    if scalars := [name for name in changed if name != RANDOM_STATE]:
        shown = (_shown(end.run.arguments(end.op).get(scalars[0])) for end in ends)
        return _describe(
            "scalar", *ends, tolerance, "{} is {} in A and {} in B".format(scalars[0], *shown)
        )
    devices = [end.run.trace.layouts[end.run.values.layout[end.value]].device for end in ends]
    moved = devices[0].partition(":")[0] != devices[1].partition(":")[0]
    where = "it runs on {} in A and on {} in B".format(*devices) if moved else ""
    if changed:
        return _describe("random", *ends, tolerance, where and f"{where}, whose generators differ")
    types = [end.run.statistics(end.value).dtype for end in ends]
    if types[0] != types[1]:
        return _describe(
            "operator", *ends, tolerance, "it gives {} in A and {} in B".format(*types)
        )
    is_unseen = pairs.has_foreign_input[pair] or any(_is_compiled(end.site) for end in ends)
    return _describe(
        "operator" if is_unseen or moved else "nondeterminism", *ends, tolerance, where
    )


def _shown(argument: tuple[int, float, str] | None) -> str:
    if argument is None:
        return "not given"
    return repr(argument[2]) if argument[2] else f"{argument[1]:.7g}"


def _is_compiled(site: Site | None) -> bool:
    return bool(site and any("inductor" in frame.file for frame in site.stack))


def _explain_by_input(pairs: Pairs, pair: int, tolerance: float) -> Divergence | None:
    """Blame the input that differs most, where it was made."""
    a, b = pairs.a, pairs.b
    found = []
    for read_a, read_b in pairs.foreign_reads(pair):
        value_a, value_b = int(a.read_value[read_a]), int(b.read_value[read_b])
        if min(value_a, value_b) >= 0:
            found.append((float(differences(a, value_a, b, value_b)), read_a, read_b))
    if not found:
        return None
    difference, read_a, read_b = max(found)
    reads = (a, read_a), (b, read_b)
    if difference <= tolerance and (tolerance or not difference):
        if pairs.difference[pair] <= tolerance or _changed_arguments(pairs, pair):
            return None
        for _, read_a, read_b in found:
            ends = _view_of(a, read_a, pairs.in_a[pair]), _view_of(b, read_b, pairs.in_b[pair])
            views = [_view(run, read) for run, read in ((a, read_a), (b, read_b))]
            if views[0] != views[1]:
                detail = "it is given another view of the same data: {} in A and {} in B"
                return _describe("scalar", *ends, tolerance, detail.format(*views))
        return None

    sources = [_source(run, int(run.read_value[read])) for run, read in reads]
    ends = _End(a, sources[0]), _End(b, sources[1])
    if not any(end.run.is_entry[end.value] for end in ends):
        for end, (run, read) in zip(ends, reads, strict=True):
            # If the other run has this value too, the operator that this run lacks comes after it.
            if len(_twins(pairs, pair, run, end.value, tolerance)):
                end.op = int(run.reads.op[read])
                end.site = run.site(end.op)
        return _describe("operator", *ends, tolerance)

    cause, collective = "input", None
    for end, (run, read) in zip(ends, reads, strict=True):
        blocks, block = run.trace.blocks, run.values.block[end.value]
        kinds = {run.trace.strings[blocks.category[x]] for x in (block, run.reads.block[read])}
        made = run.trace.sites[blocks.site[block]]
        if run.is_entry[end.value]:
            collective = run.collective_before(end.value)
            end.site = run.site(collective) if collective is not None else made
            end.site = end.site if end.site.location else run.site(end.op)
        written = [run.values.block[row] for row in run.results_of(int(run.reads.op[read]))]
        if run.name(int(run.reads.op[read])) == "aten::copy_":
            kinds |= {run.trace.strings[blocks.category[x]] for x in written}
        if _is_compiled(made):
            cause = "operator"
        elif cause == "input" and kinds & {"parameter", "buffer", "optimizer_state"}:
            cause = "weights"
    divergence = _describe(cause, *ends, tolerance)
    if collective is not None:
        divergence.from_other_ranks = True
        divergence.detail = f"{b.name(collective)} brought it from the other ranks"
    return divergence


def _source(run: Run, value: int) -> int:
    """Go back through copies and conversions."""
    while not run.is_entry[value] and run.name(op := run.values.op[value]).startswith(_MOVES):
        inputs = run.read_value[run.reads_of(op)]
        if len(inputs) != 1 or inputs[0] < 0 or run.elements[inputs[0]] != run.elements[value]:
            break
        if differences(run, int(inputs[0]), run, value) > run.spacing[value]:
            break
        value = int(inputs[0])
    return value


def _view(run: Run, read: int) -> str:
    layout = run.trace.layouts[run.reads.layout[read]]
    offset = run.reads.offset[read]
    return f"shape {list(layout.shape)}, strides {list(layout.strides or ())}, offset {offset}"


def _view_of(run: Run, read: int, value: int) -> _End:
    """At the operator that last returned the view which was read."""
    trace, reads = run.trace, run.reads
    accesses, rows = trace.accesses, run.accesses_to(reads.block[read])
    rows = rows[trace.ops.begin_ns[accesses.op[rows]] < run.time_ns[value]]
    same = (accesses.layout[rows] == reads.layout[read]) & (accesses.role[rows] == Role.VIEW)
    rows = rows[same & (accesses.offset[rows] == reads.offset[read])]
    return _End(run, int(value), int(accesses.op[rows[-1]]) if len(rows) else -1)


def _describe(cause: str, a: _End, b: _End, tolerance: float, detail: str = "") -> Divergence:
    assert a.site and b.site
    difference = float(differences(a.run, a.value, b.run, b.value))
    return Divergence(
        cause=cause,
        location=place(b.site.location),
        base_location=place(a.site.location),
        op=b.run.name(b.op),
        base_op=a.run.name(a.op),
        step=b.run.step_of(b.op),
        base_step=a.run.step_of(a.op),
        module=b.run.site(b.op).module,
        backward=bool(b.run.site(b.op).node),
        rank=b.run.trace.processes[b.run.process].rank,
        detail=detail,
        statistics=b.run.statistics(b.value),
        base_statistics=a.run.statistics(a.value),
        difference=float(f"{difference:.3g}") if math.isfinite(difference) else None,
        tolerance=float(f"{tolerance:.3g}"),
    )
