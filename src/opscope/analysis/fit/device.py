"""The predictions for one device, and the checks that they must pass."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np

from opscope.analysis.allocator import Allocator
from opscope.analysis.fit.longest import longest_steps
from opscope.analysis.fit.model import Model, Run, shared_part
from opscope.analysis.fit.results import Check, Fit, Prediction, Question, Unpredictable
from opscope.analysis.timeline import reported, reserved
from opscope.common.errors import OpscopeError
from opscope.common.units import counted, format_bytes
from opscope.trace.model import Trace

_MOST_STEPS = 50
_MOST_SIZE = 2**30
_TOLERANCE = 0.02  # of a peak
_DEVICE_MARGIN = 0.01  # of reserved memory, for what the model of the allocator leaves out


class DeviceFit:
    """Ranks that share the device are taken to peak at once."""

    def __init__(
        self, traces: Mapping[int, Trace], name: str, question: Question, longest: bool = False
    ) -> None:
        """`longest` compares only the step of each run that has the longest batch."""
        self._name, self._question, self._trace = name, question, traces[max(traces)]
        ranks = [_ranks(trace, name) for trace in traces.values()]
        if any(own.keys() != ranks[0].keys() for own in ranks):
            raise OpscopeError("the runs have different ranks: record the same job at each size")
        counts = {
            len(trace.steps.of(processes[0]))
            for trace, own in zip(traces.values(), ranks, strict=True)
            for processes in own.values()
        }
        self._finished = all(trace.complete for trace in traces.values())
        all_steps = self._finished and len(counts) == 1 and max(counts) <= _MOST_STEPS
        self._steps = None if all_steps else min(*counts, _MOST_STEPS) or None
        self._runs = [
            [
                shared_part(size, trace, name, own[rank], self._steps, self._finished)
                for (size, trace), own in zip(traces.items(), ranks, strict=True)
            ]
            for rank in ranks[0]
        ]
        self._models = self._of_all_steps = [Model(runs) for runs in self._runs]
        self._longest = longest
        if longest:
            self._runs = [longest_steps(runs) for runs in self._runs]
            self._models = [Model(runs) for runs in self._runs]
        self._measured = {runs[0].size: _peak(runs) for runs in zip(*self._runs, strict=True)}
        self._has_cache = reserved(self._trace, name) is not None
        self._driver = _driver_bytes(self._trace, name)
        known = (p.hardware[name].capacity for p in self._trace.processes if name in p.hardware)
        self._capacity = next(known, None)
        self._needed = cache(self._needed_at)

    def answer(self) -> Fit:
        question, largest = self._question, None
        budget = question.budget or self._capacity
        if budget:
            multiple = question.multiple
            largest = multiple * _largest(lambda count: self._needed(count * multiple) <= budget)
            if largest >= _MOST_SIZE:
                raise Unpredictable(
                    f"memory did not grow between the sizes {min(self._measured)} and"
                    f" {max(self._measured)}: check that the program uses the size"
                )
        shown = largest or max(question.at, default=max(self._measured))
        check = self._check(max([shown, *question.at]))
        parts = max(self._models, key=lambda model: model.peak(shown)).at_peak(shown)
        sizes = {*self._measured, *question.at, shown, *([largest // 2] if largest else [])} - {0}
        return Fit(
            device=self._name,
            budget_bytes=budget,
            driver_bytes=self._driver,
            largest=largest,
            predictions=[self._predict(size) for size in sorted(sizes)],
            check=check,
            begin_ns=self._trace.span()[0],
            explained_size=shown,
            by_line=parts.by_line,
            by_category=parts.by_category,
            caveats=self._caveats(shown, budget),
        )

    def _predict(self, size: int) -> Prediction:
        return Prediction(
            size=size,
            peak_allocated_bytes=sum(model.peak(size) for model in self._models),
            peak_reserved_bytes=self._reserved(size, False) if self._has_cache else None,
            peak_reserved_expandable_bytes=self._reserved(size, True) if self._has_cache else None,
            needed_bytes=self._needed(size),
            growth_bytes_per_step=self._growth(size),
            measured_bytes=self._measured.get(size),
        )

    def _growth(self, size: int) -> int:
        return sum(model.growth(size) for model in self._of_all_steps)

    def _needed_at(self, size: int) -> int:
        grown = self._growth(size) * max(self._question.steps - self._steps_seen, 0)
        allocated = sum(model.peak(size, cautious=True) for model in self._models)
        if not self._has_cache:
            return allocated + grown + self._driver
        expandable = bool(self._trace.segments.expandable.any())
        held = self._reserved(size, expandable, grown)
        return int(max(held, allocated) * (1 + _DEVICE_MARGIN)) + grown + self._driver

    def _reserved(self, size: int, expandable: bool, taken: int = 0) -> int:
        """`taken` is memory of the card that the allocator cannot use."""
        total = 0
        for model in self._models:
            matched, rest = model.levels(size, cautious=True)
            unmatched = int((matched + rest).max() - matched.max())
            limit = None
            if self._capacity:
                room = (self._capacity - self._driver - taken) / (1 + _DEVICE_MARGIN)
                limit = int(room / len(self._models)) - unmatched
            if matched.max() > (self._capacity or 2**44):  # it fails however the blocks are placed
                total += int(matched.max()) + unmatched
                continue
            blocks = model.block_of_event
            sizes, streams = model.block_sizes(size, True)[blocks], model.blocks.stream[blocks]
            columns = blocks, model.is_free, sizes, streams
            events = zip(*(column.tolist() for column in columns), strict=True)
            total += Allocator(expandable, limit).replay(events) + unmatched
        return total

    @property
    def _steps_seen(self) -> int:
        return len(self._of_all_steps[0].run.step_ends)

    def _check(self, farthest: int) -> Check:
        size, measured = max(self._measured.items())
        smaller = [Model(runs[:-1]) for runs in self._runs]
        predicted = sum(model.peak(size) for model in smaller)
        check = Check(size, measured, predicted, predicted / max(measured, 1) - 1)
        if abs(check.error) > _TOLERANCE:
            raise self._refusal(
                smaller[0],
                size,
                f"the smaller runs predict {format_bytes(predicted)} at size {size}, where"
                f" {format_bytes(measured)} was measured",
            )
        for known, seen in sorted(self._measured.items())[-2:]:
            fitted = sum(model.peak(known) for model in self._models)
            if abs(fitted - seen) > 2 * _TOLERANCE * seen:
                evidence = f"no fit gives the {format_bytes(seen)} measured at size {known}"
                raise self._refusal(smaller[0], known, evidence)
        whole = measured_peak(self._trace, self._name)
        if whole > measured * (1 + _TOLERANCE) and not self._growth(size):
            raise Unpredictable(
                f"cannot predict this program: at size {size} it peaks at {format_bytes(whole)},"
                f" after the {counted(self._steps_seen, 'step')} that all runs have; give runs"
                " that have the same steps, and the longest batch among them"
            )
        # What is a small part of these runs may be most of a large one.
        peak = sum(model.peak(farthest) for model in self._models)
        cautious = sum(model.peak(farthest, cautious=True) for model in self._models)
        if cautious > peak * (1 + 2 * _TOLERANCE):
            doubt = f"the peak at size {farthest} is uncertain by {cautious / peak - 1:.0%}"
            raise self._refusal(smaller[0], farthest, doubt)
        return check

    def _refusal(self, smaller: Model, size: int, evidence: str) -> Unpredictable:
        """It names the line on which the fits with and without the largest run differ most."""
        change: Counter[str] = Counter()
        for model, sign in ((self._models[0], 1), (smaller, -1)):
            for line in model.at_peak(size).by_line:
                change[f" from {line.file}:{line.line}" if line.file else ""] += sign * line.bytes
        where = max(change, key=lambda line: abs(change[line]), default="")
        cause = f"the memory{where} follows no formula that these runs show"
        return Unpredictable(
            f"cannot predict this program: {evidence}, and {cause}; add runs at larger sizes,"
            " or if shapes depend on the data, pad them to their largest"
        )

    def _caveats(self, size: int, budget: int | None) -> list[str]:
        caveats = []
        if self._longest:
            caveats.append("Batches differ in length. This is for the longest that the runs had.")
        if self._steps or not self._finished:
            caveats.append(
                f"This covers the first {counted(self._steps_seen, 'step')}"
                + (" and what follows the last." if self._finished else ".")
                + " An evaluation, a checkpoint or a longer batch in a later step may need more."
            )
        if growth := self._growth(size):
            sentence = f"Memory grows by {format_bytes(growth)} a step at size {size}"
            if self._question.steps:
                caveats.append(f"{sentence}, which is counted for {self._question.steps:,} steps.")
            else:
                left = max((budget or 0) - self._needed(size), 0) // growth + self._steps_seen
                lasts = f", so it fits for only {counted(left, 'step')}" if budget else ""
                caveats.append(
                    f"{sentence}{lasts}. Give --steps to count that, or find it with `opscope run`."
                )
        return caveats


def _ranks(trace: Trace, device: str) -> dict[int | None, list[int]]:
    """The processes of each rank that uses the device. The one that takes the steps is first."""
    count, blocks = len(trace.processes), trace.blocks
    used = np.bincount(blocks.process[blocks.device == trace.strings.find(device)], minlength=count)
    ranks: dict[int | None, list[int]] = {}
    for row in sorted(
        np.flatnonzero(used).tolist(),
        key=lambda row: (not trace.processes[row].marks_steps, -used[row]),
    ):
        ranks.setdefault(trace.processes[row].rank, []).append(row)
    return ranks


def measured_peak(trace: Trace, device: str) -> int:
    """Counted as predictions are, with each rank at its own peak."""
    ranks = _ranks(trace, device).values()
    return _peak([shared_part(0, trace, device, processes, None, True) for processes in ranks])


def _peak(runs: Sequence[Run]) -> int:
    return sum(run.curve.peak + run.others for run in runs)


def _driver_bytes(trace: Trace, device: str) -> int:
    """What the card holds beside the allocator's segments: contexts, kernels, other programs."""
    driver, segments = reported(trace, device, "driver"), reserved(trace, device)
    if not driver:
        return 0
    time_ns = int(driver.times[-1])
    return max(int(driver.levels[-1]) - (int(segments.at(time_ns)) if segments else 0), 0)


def _largest(holds: Callable[[int], bool]) -> int:
    """The largest number for which this holds, by doubling and then halving; 0 if there is none."""
    low, high = 0, 1
    while holds(high):
        if high >= _MOST_SIZE:
            return high
        low, high = high, 2 * high
    return low + bisect_left(range(low + 1, high), True, key=lambda number: not holds(number))
