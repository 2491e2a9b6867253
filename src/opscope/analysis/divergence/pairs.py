"""Compare the paired values of two runs, and find the pairs at which a difference is new."""

from __future__ import annotations

import math
import sys
from functools import cached_property, partial

import numpy as np

from opscope.analysis.divergence.alignment import Alignment
from opscope.analysis.divergence.distances import differences
from opscope.analysis.divergence.noise import NOT_NOISE, OVER_NOISE, Noise
from opscope.analysis.divergence.run import FLOAT32_ROUNDING, Run, rounding
from opscope.trace.lookup import backward_sites
from opscope.trace.table import Column

_SAME_NUMBER = 1e-6
_LARGEST = {"float16": 65504.0, "bfloat16": 3.3895314e38, "float32": 3.4028235e38}
_ESTIMATE_ERROR = 3  # the factor by which two estimates of one difference may differ


class Pairs:
    """Arrays have one item a pair, in B's order, unless they are named `read_*`."""

    def __init__(self, a: Run, b: Run, step_offset: int, earlier_noise: float = 0) -> None:
        self.a, self.b, self.step_offset = a, b, step_offset
        self.runs = a, b
        found = Alignment(a, b, step_offset)
        self.in_a, self.in_b, self._codes = found.in_a, found.in_b, found.codes
        self.has_steps, self.thorough = found.has_steps, found.thorough
        self.op_a, self.op_b = a.values.op[self.in_a], b.values.op[self.in_b]
        self.difference = differences(a, self.in_a, b, self.in_b)
        self.differs = a.values.hash[self.in_a] != b.values.hash[self.in_b]
        spacing = np.maximum(a.spacing[self.in_a], b.spacing[self.in_b])
        # Once only one run has used a narrow type, even its float32 may have been through that.
        so_far = (
            np.maximum.accumulate(a.spacing)[self.in_a],
            np.maximum.accumulate(b.spacing)[self.in_b],
        )
        self.rounding = rounding(np.where(so_far[0] == so_far[1], spacing, np.maximum(*so_far)))
        # The same code runs both, so they are surely meant to be the same value.
        self.same_code = self.code(a)[self.in_a] == self.code(b)[self.in_b]
        self.same_code &= ~sums_gradients(b, self.op_b)
        self._pair_reads(earlier_noise)

    def __len__(self) -> int:
        return len(self.in_a)

    def code(self, run: Run) -> Column:
        """For each value, a number for its operator and the innermost line that called it."""
        return self._codes[run is self.b]

    def _pair_reads(self, earlier_noise: float) -> None:
        """Compare the inputs of the paired operators, the first with the first and so on."""
        a, b = self.a, self.b
        ops_b, first_pairs, op_of_pair = np.unique(
            self.op_b, return_index=True, return_inverse=True
        )
        ops_a = self.op_a[first_pairs]
        (start_a, end_a), (start_b, end_b) = (
            (np.searchsorted(run.reads.op, ops), np.searchsorted(run.reads.op, ops, "right"))
            for run, ops in ((a, ops_a), (b, ops_b))
        )
        counts = np.minimum(end_a - start_a, end_b - start_b)
        op = np.repeat(np.arange(len(ops_b)), counts)
        nth = np.arange(len(op)) - np.repeat(np.cumsum(counts) - counts, counts)
        read_a, read_b = start_a[op] + nth, start_b[op] + nth

        def any_read(mask: Column) -> Column:
            return np.bincount(op, mask, len(ops_b)) > 0

        def highest(of_reads: Column) -> Column:
            most = np.zeros(len(ops_b))
            np.maximum.at(most, op, of_reads)
            return most

        same_view = _view(a, read_a) == _view(b, read_b)
        same_view &= a.reads.offset[read_a] == b.reads.offset[read_b]
        # Strides do not matter to a whole tensor, as when one run has its channels last.
        same_shape = _view(a, read_a, False) == _view(b, read_b, False)
        same_view |= same_shape & a.reads_as_written[read_a] & b.reads_as_written[read_b]
        value_a, value_b = a.read_value[read_a], b.read_value[read_b]
        both = (value_a >= 0) & (value_b >= 0)
        same_bits = both & (a.values.hash[value_a] == b.values.hash[value_b])
        both_entries = both & a.is_entry[value_a] & b.is_entry[value_b]
        identical = same_bits & same_view
        unwritten = a.reads_unwritten[read_a] | b.reads_unwritten[read_b]

        # An input that two paired operators wrote has been judged there.
        writer = np.full(len(b.trace.ops) + 1, -1)
        writer[ops_b] = np.arange(len(ops_b))
        writer = writer[b.read_writer[read_b]]
        follows = (writer >= 0) & (ops_a[writer] == a.read_writer[read_a]) & same_view
        # Gradients that agree without GradScaler's factor are still other inputs outside backward.
        is_scaled = both & (a.scale[value_a] != b.scale[value_b])
        is_scaled &= (a.scale[self.in_a] == b.scale[self.in_b])[first_pairs[op]]
        follows &= ~is_scaled
        self.reads_scaled = any_read(is_scaled)[op_of_pair]
        same_op = (end_a - start_a == end_b - start_b) & (
            a.argument_hashes[ops_a] == b.argument_hashes[ops_b]
        )
        names = [np.array(run.trace.strings, object) for run in (a, b)]
        same_op &= names[0][a.trace.ops.name[ops_a]] == names[1][b.trace.ops.name[ops_b]]
        op_differs = np.bincount(op_of_pair, self.differs) > 0
        passes_on = same_op & ~any_read(~(identical | follows | unwritten))
        read_difference = np.where(both, differences(a, value_a, b, value_b), 0)

        # Each pair's parent wrote the input that differs most, unless the difference is new here.
        passed = np.where(both, read_difference, self.difference[first_pairs[writer]])
        passed = np.where(follows, passed, 0)
        largest, parent = highest(passed), np.full(len(ops_b), -1)
        is_largest = (passed == largest[op]) & (passed > 0)
        parent[op[is_largest]] = first_pairs[writer[is_largest]]
        own, parent = np.arange(len(self)), parent[op_of_pair]
        inherits = passes_on[op_of_pair] | (self.difference <= OVER_NOISE * largest[op_of_pair])
        parent = np.where(inherits & (parent >= 0) & (parent < own), parent, own)
        self.noise = Noise(self.difference, self.rounding, parent, earlier_noise)

        doubtful = ~self.same_code & (self.difference > self.tolerance) & ~passes_on[op_of_pair]
        follows &= ~(np.bincount(op_of_pair, doubtful) > 0)[writer]
        inherited = unwritten | (follows & ~identical & (both | op_differs[writer]))
        foreign = ~(identical | follows | unwritten)

        self.has_foreign_input = (any_read(foreign) | (end_a - start_a != end_b - start_b))[
            op_of_pair
        ]
        is_explained = same_op & ~any_read(foreign) & any_read(inherited)
        # The same operator only passes a difference on, however much it may amplify it.
        self.is_origin = self.differs & ~is_explained[op_of_pair]
        self.reads_unwritten = any_read(unwritten)[op_of_pair]
        self.inherits = any_read(inherited)[op_of_pair]
        self.input_difference = highest(read_difference)[op_of_pair]
        is_nonfinite = a.values.nonfinite > 0, b.values.nonfinite > 0
        had_one = any_read(both & (is_nonfinite[0][value_a] != is_nonfinite[1][value_b]))
        # Rounding does this only by an overflow, or at the edge of a function's domain.
        self.turns_nonfinite = is_nonfinite[0][self.in_a] != is_nonfinite[1][self.in_b]
        self.turns_nonfinite &= (same_op & ~had_one & ~any_read(unwritten))[op_of_pair]
        noise = np.where(inherited & (read_difference < NOT_NOISE), read_difference, 0)
        self._input_noise = highest(noise)[op_of_pair]
        spacings = a.spacing[value_a], b.spacing[value_b]
        is_cast = (spacings[0] != spacings[1]) & (
            read_difference <= rounding(np.maximum(*spacings))
        )
        entered = np.where(both_entries & ~is_cast, read_difference, 0)
        self.entry_difference = highest(entered)[op_of_pair]
        self._foreign = ops_b[op[foreign]], read_a[foreign], read_b[foreign]

    def foreign_reads(self, pair: int) -> list[tuple[int, int]]:
        """The inputs that are neither the same in both runs, nor from paired operators."""
        ops, in_a, in_b = self._foreign
        rows = slice(*np.searchsorted(ops, np.array([0, 1], ops.dtype) + self.op_b[pair]))
        return list(zip(in_a[rows].tolist(), in_b[rows].tolist(), strict=True))

    def changed_arguments(self, pair: int) -> list[str]:
        """One that the program computed from its values may differ by their rounding."""
        in_a, in_b = self.a.arguments(self.op_a[pair]), self.b.arguments(self.op_b[pair])
        layouts = self.a.layout(self.in_a[pair]), self.b.layout(self.in_b[pair])
        limits = [_LARGEST.get(layout.dtype, sys.float_info.max) for layout in layouts]
        changed = []
        for name in in_a | in_b:
            first, second = in_a.get(name), in_b.get(name)
            if first and second and first[0] == second[0]:
                continue
            if first and second and first[1] and second[1]:
                # A mask is filled with the lowest number of its own type.
                shares = first[1] / limits[0], second[1] / limits[1]
                if abs(shares[0]) > 0.1 and math.isclose(*shares, rel_tol=_SAME_NUMBER):
                    continue
                typed_in = all(
                    math.isclose(float(f"{x:.3g}"), x, rel_tol=2e-7) for x in (first[1], second[1])
                )
                noise = _SAME_NUMBER if typed_in else max(_SAME_NUMBER, self.noise_at(pair))
                is_count = first[1] == second[1] and first[1].is_integer()  # as a permuted list is
                if math.isclose(first[1], second[1], rel_tol=noise) and not is_count:
                    continue
            changed.append(name)
        return changed

    @cached_property
    def tolerance(self) -> Column:
        """A lower bound of `tolerance_at`, for all pairs at once."""
        return np.maximum(self.rounding, OVER_NOISE * self.noise.levels)

    def noise_at(self, pair: int) -> float:
        return OVER_NOISE * float(max(self.noise.at(pair), self._input_noise[pair]))

    def entry_tolerance(self, pair: int) -> float:
        """Data from outside were not rounded here, but they may be the run's own, loaded again."""
        return max(FLOAT32_ROUNDING, self.noise_at(pair))

    def tolerance_at(self, pair: int) -> float:
        if self.entry_difference[pair] > (tolerance := self.entry_tolerance(pair)):
            return tolerance
        inputs = [
            run.spacing[value]
            for run, op in ((self.a, self.op_a[pair]), (self.b, self.op_b[pair]))
            for value in run.read_value[run.reads_of(op)]
            if value >= 0
        ]
        coarsest = float(rounding(np.array(inputs)).max(initial=self.rounding[pair]))
        return max(coarsest, self.noise_at(pair), self._passed_on_unpaired(pair))

    def _passed_on_unpaired(self, pair: int) -> float:
        """The rounding that came to it through operators which only one run has, such as casts."""
        most = 0.0
        for run, rows, pair_of in zip(self.runs, (self.in_a, self.in_b), self.pair_of, strict=True):
            is_paired = partial(_is_paired, pair_of)
            for at in pair_of[list(filter(is_paired, run.sources(rows[pair], is_paired)[1:]))]:
                if not self.is_origin[at] and self.difference[at] < NOT_NOISE:
                    most = max(most, float(self.difference[at]))
        return _ESTIMATE_ERROR * most

    @cached_property
    def pair_of(self) -> list[Column]:
        """For each value of each run, or -1."""
        pair_of = [np.full(len(run.values), -1) for run in (self.a, self.b)]
        pair_of[0][self.in_a] = pair_of[1][self.in_b] = np.arange(len(self))
        return pair_of


def _is_paired(pair_of: Column, value: int) -> bool:
    return bool(pair_of[value] >= 0)


def _view(run: Run, reads: Column, strided: bool = True) -> Column:
    """A number for each shape with its strides, but for those of a dimension of one."""
    dims = (zip(x.shape, x.strides or (), strict=False) for x in run.trace.layouts)
    views = [hash(tuple((n, stride * strided) for n, stride in own if n > 1)) for own in dims]
    return np.array(views)[run.reads.layout[reads]]


def sums_gradients(run: Run, ops: Column) -> Column:
    """Autograd adds a tensor's gradients in an order that any cast or view in the graph changes."""
    trace = run.trace
    backward = backward_sites(trace)[trace.ops.site[ops]]
    sums = [trace.strings.find(name) for name in ("aten::add.Tensor", "aten::add_.Tensor")]
    return backward & np.isin(trace.ops.name[ops], sums)
