"""Follow a difference downstream, to see whether it reaches a result of the program."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import numpy as np

from opscope.analysis.divergence.distances import differences
from opscope.analysis.divergence.pairs import Pairs
from opscope.analysis.divergence.run import RANDOM_STATE, Run
from opscope.trace.table import Column

_MOST_FOLLOWED = 300  # values downstream of a candidate
_MOST_FOLLOWED_PARTS = 5000  # work that is done in other parts may agree only in its gradients
_NEAREST_RESULTS = 8
_NEAR = 4096  # values on either side in which a twin is sought, where no steps are marked
# These give a flag or views.
_WRITE_NOTHING = (
    "aten::is_nonzero",
    "aten::equal",
    "aten::allclose",
    "aten::unflatten_dense_tensors",
)


class Flow:
    """A value's twin is one of the other run's that equals it, at about the same point."""

    def __init__(self, pairs: Pairs) -> None:
        self._pairs = pairs
        self._marks_steps = all(run.trace.processes[run.process].marks_steps for run in pairs.runs)
        self.harmless: set[tuple[Run, int]] = set()

    def matters(self, pair: int, tolerance: float) -> bool:
        """Not if the two were paired by mistake, are never used, or lead to the same results."""
        pairs = self._pairs
        sides = (pairs.a, int(pairs.in_a[pair])), (pairs.b, int(pairs.in_b[pair]))
        if self.harmless.intersection(sides):
            return False
        if pairs.step_offset and all(_is_only_a_total(run, value) for run, value in sides):
            return False
        if pairs.difference[pair] > tolerance and self._is_mispaired(pair, tolerance):
            return False
        # Both are followed, since what is found harmless is remembered.
        in_a, in_b = (self._flows_on(pair, run, value, tolerance) for run, value in sides)
        return in_a and in_b

    def twins(self, pair: int, run: Run, value: int, tolerance: float) -> Column:
        pairs = self._pairs
        other, own_rows, other_rows = (
            (pairs.b, pairs.in_a, pairs.in_b)
            if run is pairs.a
            else (pairs.a, pairs.in_b, pairs.in_a)
        )
        at = other_rows[pair]
        if self._marks_steps:
            step = other.step[at] + run.step[value] - run.step[own_rows[pair]]
            rows = np.arange(*np.searchsorted(other.step, [step, step + 1]))
            if pairs.step_offset:  # a resumed run sets itself up again
                setup = np.arange(np.searchsorted(other.step, other.step[0], "right"))
                rows = np.append(setup, rows)
        else:
            rows = np.arange(max(at - _NEAR, 0), min(at + _NEAR, len(other.values)))
        rows = rows[other.elements[rows] == run.elements[value]]
        # Among many single numbers, some are close by chance.
        tolerance = min(tolerance, 1e-3 if run.elements[value] == 1 else 0.1)
        return rows[differences(run, value, other, rows) <= tolerance]

    def _is_mispaired(self, pair: int, tolerance: float) -> bool:
        pairs = self._pairs
        in_b = self.twins(pair, pairs.a, pairs.in_a[pair], tolerance)
        in_a = self.twins(pair, pairs.b, pairs.in_b[pair], tolerance)
        if not pairs.same_code[pair]:
            return bool(len(in_a) or len(in_b))
        codes = np.append(pairs.code(pairs.a)[in_a], pairs.code(pairs.b)[in_b])
        is_moved = (len(in_a) and len(in_b)) or pairs.code(pairs.b)[pairs.in_b[pair]] in codes
        return bool(is_moved) and not self._makes_something_new(pair, tolerance)

    def _makes_something_new(self, pair: int, tolerance: float) -> bool:
        """Work in another order does not, but another row of a table does, though each is used."""
        pairs, b = self._pairs, self._pairs.b
        made = [int(pairs.in_b[pair])]
        for value in made:
            own = int(pairs.pair_of[1][value])
            if own != pair and (own < 0 or pairs.is_origin[own]):
                continue
            sides = (pairs.a, int(pairs.in_a[own])), (b, value)
            if not any(len(self.twins(own, run, each, tolerance)) for run, each in sides):
                return all(self._flows_on(own, *side, tolerance, True) for side in sides)
            if len(made) < _NEAREST_RESULTS:
                made += [result for op in b.readers(value)[0] for result in b.results_of(op)]
        return False

    def _flows_on(
        self, pair: int, run: Run, start: int, tolerance: float, reordered: bool = False
    ) -> bool:
        """It does not if it is overwritten, or if all that is made from it agrees again."""
        pairs = self._pairs
        in_parts = pairs.a.elements[pairs.in_a[pair]] != pairs.b.elements[pairs.in_b[pair]]
        agrees = self._test_of_agreement(pair, run, start, tolerance, in_parts or reordered)
        may_be_discarded = _is_spare_draw(run, start)
        waiting, seen, followed = deque([start]), {start}, []
        gives_number = gradients_agree = False
        while waiting and len(seen) < (_MOST_FOLLOWED_PARTS if in_parts else _MOST_FOLLOWED):
            value = waiting.popleft()
            if (run, value) in self.harmless or agrees(value):
                gradients_agree |= run.category(run.values.block[value]) == "gradient"
                continue
            followed.append(value)
            readers, overwritten = run.readers(value)
            if not readers and not overwritten and not (may_be_discarded and run.is_freed(value)):
                if not (in_parts and run.elements[value] == 1):
                    return True
                gives_number = True  # as the loss of a micro-batch, which is only printed
            for op in (op for op in readers if not _shows_later(run, op, value)):
                results = list(run.results_of(op))
                if not results:  # as a collective
                    return True
                if any(map(run.is_index, results)) and self._is_passed_on(run, value, tolerance):
                    return True  # scores that differ count, even if the same one is the highest
                diluted = (self._is_only_diluted(run, value, x, tolerance) for x in results)
                if pairs.same_code[pair] and any(diluted):
                    return True
                waiting += [result for result in results if result not in seen]
                seen.update(results)
        if waiting or (gives_number and not gradients_agree):
            return True
        if in_parts:
            self.harmless.update((run, value) for value in followed)
        return False

    def _is_passed_on(self, run: Run, value: int, tolerance: float) -> bool:
        """Whether both runs compute these numbers in the same way, and yet they differ."""
        pairs = self._pairs
        pair = pairs.pair_of[run is pairs.b][value]
        if pair < 0 or run.is_integer[value] or not tolerance < pairs.difference[pair] < np.inf:
            return False
        return bool(pairs.same_code[pair] or not pairs.is_origin[pair])

    def _is_only_diluted(self, run: Run, value: int, result: int, tolerance: float) -> bool:
        """Whether its difference is all still there, but looks like rounding in a large sum."""
        pairs = self._pairs
        both = pairs.pair_of[run is pairs.b][[value, result]]
        if both.min() < 0 or pairs.is_origin[both[1]]:
            return False
        before, after = pairs.difference[both]
        first, second = pairs.b.norm[pairs.in_b[both]]
        return bool(after <= tolerance < before < np.inf and 2 * after * second >= before * first)

    def _test_of_agreement(
        self, pair: int, run: Run, start: int, tolerance: float, is_other_way: bool
    ) -> Callable[[int], bool]:
        """Where the code is the same, a difference that merely fades has not gone away."""
        pairs = self._pairs
        other, in_other = (pairs.b, pairs.in_b) if run is pairs.a else (pairs.a, pairs.in_a)
        is_large = pairs.difference[pair] > tolerance

        def has_twin(value: int) -> bool:
            return value != start and bool(len(self.twins(pair, run, value, tolerance)))

        def has_sure_twin(value: int) -> bool:
            if value == start or run.elements[value] == 1:
                return False
            rows = self.twins(pair, run, value, tolerance)
            rows = rows[~other.is_entry[rows] & (rows >= in_other[pair])]
            by_other_code = pairs.code(other)[rows] != pairs.code(run)[value]
            is_equal = other.values.hash[rows] == run.values.hash[value]
            return bool(((by_other_code & is_large) | is_equal).any())

        if is_other_way or pairs.turns_nonfinite[pair] or not pairs.same_code[pair]:
            return has_twin
        return has_sure_twin if tolerance else lambda _: False


def _is_only_a_total(run: Run, start: int) -> bool:
    """Whether it is a sum that makes only single numbers. A resumed run's log starts from zero."""
    if run.elements[start] > 1 or not run.name(run.values.op[start]).startswith("aten::add"):
        return False
    made = [start]
    for value in made:
        if len(made) < _MOST_FOLLOWED:
            results = (x for op in run.readers(value)[0] for x in run.results_of(op))
            made += [result for result in results if result not in made]
    return bool((run.elements[made] == 1).all())


def _is_spare_draw(run: Run, value: int) -> bool:
    """Whether it may be thrown away. Random indices are read by `tolist`, which is no operator."""
    is_indices = run.is_integer[value] and run.elements[value] > 1
    return RANDOM_STATE in run.arguments(run.values.op[value]) and not is_indices


def _shows_later(run: Run, op: int, value: int) -> bool:
    """Whether it only decides a branch, seeds a loader's workers or receives rank 0's value."""
    if run.name(op) == "c10d::broadcast_":
        return bool(run.trace.processes[run.process].rank)
    if run.name(op) != "aten::item":
        return run.name(op) in _WRITE_NOTHING
    caller = run.site(op).stack[0].file if run.site(op).stack else ""
    return run.layout(value).dtype == "bool" or "torch/utils/data/" in caller
