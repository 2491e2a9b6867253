"""Pair the values of two runs, and find the pairs at which a difference is new."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from opscope.analysis.diff.align import align
from opscope.analysis.divergence.run import Run, differences
from opscope.trace.lookup import backward_sites
from opscope.trace.sites import Site
from opscope.trace.table import Column, Pool

# How many of a type's spacings one operator may be off by, when it sums in another order.
_FLOAT32_SPACINGS, _HALF_SPACINGS = 128, 4
FLOAT32_ROUNDING = _FLOAT32_SPACINGS * 2.0**-23
_OVER_NOISE = 10  # times the difference that rounding has built up
_NOISE_PAIRS, _NOISE_QUANTILE = 64, 0.9
_NOT_NOISE = 0.3  # a larger difference is from cancellation, or from a value that nothing uses


def rounding(spacing: Column) -> Column:
    return spacing * np.where(spacing > 1e-6, _HALF_SPACINGS, _FLOAT32_SPACINGS)


class Pairs:
    """Arrays have one item a pair, in B's order, unless they are named `read_*`."""

    def __init__(self, a: Run, b: Run, step_offset: int, earlier_noise: float = 0) -> None:
        self.a, self.b, self.step_offset, self._earlier_noise = a, b, step_offset, earlier_noise
        self.has_steps = _steps_correspond(a, b)
        self._places = Pool()
        self.in_a, self.in_b, self.thorough = self._align()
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
        self.same_code &= ~_sums_gradients(b, self.op_b)
        self._pair_reads()

    def __len__(self) -> int:
        return len(self.in_a)

    def code(self, run: Run) -> Column:
        """For each value, a number for its operator and the innermost line that called it."""
        return self._codes[run is self.b]

    @cached_property
    def _codes(self) -> list[Column]:
        return [self._keys(run, "line") for run in (self.a, self.b)]

    def _keys(self, run: Run, by: str) -> Column:
        def describe(site: Site) -> object:
            if by == "line":
                file, line, _ = site.call_path[0] if site.call_path else ("", 0, "")
                return file.replace("\\", "/").rpartition("/")[2], line, site.node
            return (site.module, site.node) if by == "module" else bool(site.node)

        trace, op = run.trace, run.values.op
        sites = np.array([self._places.add(describe(site)) for site in trace.sites], np.int64)
        names = np.array([self._places.add(name) for name in trace.strings], np.int64)
        return sites[trace.ops.site[op]] << 24 | names[trace.ops.name[op]]

    def _align(self) -> tuple[Column, Column, bool]:
        """By module and size; then what is left by line, and at last by size alone."""
        a, b, offset = self.a, self.b, self.step_offset
        steps = a.step, b.step + offset
        rest_a, rest_b = a.results, b.results
        if (
            len(rest_a)
            and len(rest_b)
            and (self.has_steps or offset)
            and not (a.continues and b.continues)
        ):
            first = max(steps[0][rest_a[0]], steps[1][rest_b[0]])
            rest_a, rest_b = rest_a[steps[0][rest_a] >= first], rest_b[steps[1][rest_b] >= first]
        shared = np.intersect1d(steps[0][rest_a], steps[1][rest_b])[: None if self.has_steps else 0]
        found_a, found_b, thorough = [], [], True
        for by in ("module", "line", "size"):
            keys, cuts = [], []
            for run, step, rest in ((a, steps[0], rest_a), (b, steps[1], rest_b)):
                key = self.code(run) if by == "line" else self._keys(run, by)
                sizes = run.elements.astype(np.int64) * (by != "line")
                keys.append((key * 1_000_003 + sizes)[rest])
                carried = [np.searchsorted(run.time_ns[rest], run.begin_ns)] * (
                    a.continues and b.continues
                )
                ends = np.searchsorted(step[rest], shared, "right")
                cuts.append(np.sort(np.append(ends, np.array(carried, int))))
            if len(shared):  # one run may have gone on for longer
                keys = [key[: cut[-1]] for key, cut in zip(keys, cuts, strict=True)]
            in_a, in_b, looked_into_all = align(keys[0], keys[1], cuts[0], cuts[1])
            thorough &= looked_into_all
            found_a.append(rest_a[in_a])
            found_b.append(rest_b[in_b])
            rest_a, rest_b = np.delete(rest_a, in_a), np.delete(rest_b, in_b)
        # Whatever operators lead to it, each run's last value is taken for its result.
        last_a, last_b = a.results[-1:], b.results[-1:]
        if len(rest_a) and len(rest_b) and (rest_a[-1], rest_b[-1]) == (last_a[0], last_b[0]):
            same_step = steps[0][last_a] == steps[1][last_b] or not self.has_steps
            if same_step and a.is_last and b.is_last and a.elements[last_a] == b.elements[last_b]:
                found_a.append(last_a)
                found_b.append(last_b)
        in_a, in_b = np.concatenate(found_a), np.concatenate(found_b)
        order = np.argsort(in_b)
        return in_a[order], in_b[order], thorough

    def _pair_reads(self) -> None:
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

        same_view = self._view(a, read_a) == self._view(b, read_b)
        same_view &= a.reads.offset[read_a] == b.reads.offset[read_b]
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
        same_op = (end_a - start_a == end_b - start_b) & (
            a.argument_hashes[ops_a] == b.argument_hashes[ops_b]
        )
        names = [np.array(run.trace.strings, object) for run in (a, b)]
        same_op &= names[0][a.trace.ops.name[ops_a]] == names[1][b.trace.ops.name[ops_b]]
        op_differs = np.bincount(op_of_pair, self.differs) > 0
        passes_on = same_op & ~any_read(~(identical | follows | unwritten))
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
        read_difference = np.where(both, differences(a, value_a, b, value_b), 0)
        inherited_most, entry_most = np.zeros((2, len(ops_b)))
        noise = np.where(inherited & (read_difference < _NOT_NOISE), read_difference, 0)
        np.maximum.at(inherited_most, op, noise)
        spacings = a.spacing[value_a], b.spacing[value_b]
        is_cast = (spacings[0] != spacings[1]) & (
            read_difference <= rounding(np.maximum(*spacings))
        )
        np.maximum.at(entry_most, op, np.where(both_entries & ~is_cast, read_difference, 0))
        self._input_noise = inherited_most[op_of_pair]
        self.entry_difference = entry_most[op_of_pair]
        self._foreign = ops_b[op[foreign]], read_a[foreign], read_b[foreign]

    def _view(self, run: Run, reads: Column) -> Column:
        """A number for each shape with its strides, but for those of a dimension of one."""
        views = [
            tuple((n, stride) for n, stride in zip(x.shape, x.strides or (), strict=False) if n > 1)
            for x in run.trace.layouts
        ]
        return np.array([self._places.add(view) for view in views])[run.reads.layout[reads]]

    def foreign_reads(self, pair: int) -> list[tuple[int, int]]:
        """The inputs that are neither the same in both runs, nor from paired operators."""
        ops, in_a, in_b = self._foreign
        rows = slice(*np.searchsorted(ops, np.array([0, 1], ops.dtype) + self.op_b[pair]))
        return list(zip(in_a[rows].tolist(), in_b[rows].tolist(), strict=True))

    @cached_property
    def noise(self) -> Column:
        """The difference that rounding had built up before each pair, at its highest so far."""
        sound = np.where(self.difference < _NOT_NOISE, self.difference, 0)
        groups = np.append(sound, np.zeros(-len(sound) % _NOISE_PAIRS)).reshape(-1, _NOISE_PAIRS)
        levels = np.quantile(groups, _NOISE_QUANTILE, axis=1) if len(groups) else np.zeros(0)
        return np.repeat(
            np.maximum.accumulate(np.append(self._earlier_noise, levels)), _NOISE_PAIRS
        )[: len(sound)]

    @cached_property
    def tolerance(self) -> Column:
        """A lower bound of `tolerance_at`, for all pairs at once."""
        return np.maximum(self.rounding, _OVER_NOISE * self.noise)

    def noise_at(self, pair: int) -> float:
        recent = self.difference[max(pair - _NOISE_PAIRS, 0) : pair]
        recent = recent[recent < _NOT_NOISE]
        latest = np.quantile(recent, _NOISE_QUANTILE) if len(recent) else 0
        return _OVER_NOISE * float(max(self.noise[pair], self._input_noise[pair], latest))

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
        return max(coarsest, self.noise_at(pair))


def _steps_correspond(a: Run, b: Run) -> bool:
    """Steps that were inferred may be of different loops, unless there are as many of each."""
    sources = {run.trace.processes[run.process].step_source for run in (a, b)}
    counts = {int((run.trace.steps.process == run.process).sum()) for run in (a, b)}
    return "" not in sources and ("loop" not in sources or len(counts) == 1)


def _sums_gradients(run: Run, ops: Column) -> Column:
    """Autograd adds a tensor's gradients in an order that any cast or view in the graph changes."""
    trace = run.trace
    backward = backward_sites(trace)[trace.ops.site[ops]]
    sums = [trace.strings.find(name) for name in ("aten::add.Tensor", "aten::add_.Tensor")]
    return backward & np.isin(trace.ops.name[ops], sums)
