"""Choose the sizes at which `fit` tries a command, until the runs predict its memory."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence

import psutil
from msgspec.structs import replace

from opscope.analysis.fit import FEWEST_RUNS, Fit, Question, Unpredictable, fit, measured_peak
from opscope.analysis.timeline import device_names
from opscope.cli.trials import Failure
from opscope.common.errors import OpscopeError
from opscope.common.text import printable
from opscope.common.units import format_bytes
from opscope.trace.model import Trace

_FIRST_SIZES = (2, 4, 8, 16, 32, 64, 128, 256)  # a model may need a least size, as of an image
_FITTED_RUNS = 5  # the largest, as the smallest sizes often take other kernels
_EXTRA_TRIALS = 4
_FARTHEST = 16  # times the largest size tried: padding and other kernels show only nearby


class Search:
    def __init__(self, trial: Callable[[int], Trace | Failure], question: Question) -> None:
        self._trial, self._question = trial, question
        self._traces: dict[int, Trace] = {}
        self._failures: dict[int, Failure] = {}

    def at_sizes(self, sizes: Sequence[int]) -> Fit:
        for size in sizes:
            if not self._try(size):
                raise self._failed(size)
        return fit(self._traces, self._question)

    def automatically(self) -> Fit:
        self._first_runs()
        answer = self._fit()
        for _ in range(_EXTRA_TRIALS):
            size = self._next_size(answer)
            if not size or size in self._failures or not self._try(size):
                break
            answer = self._fit()
        # Powers of two hide padding, which the size just above one shows in full.
        if (odd := sorted(self._traces)[-2] + 1) not in self._traces:
            if not self._try(odd):
                self._question = replace(self._question, multiple=math.gcd(*self._traces))
            answer = self._fit()
        if isinstance(answer, Unpredictable):
            peaks = (f"{format_bytes(self._peak(n))} at size {n}" for n in sorted(self._traces))
            print(f"opscope: measured {', '.join(peaks)}", file=sys.stderr)
            raise answer
        if self._question.multiple > 1:
            answer.caveats.append(
                f"The program failed at size {odd}, so only multiples of"
                f" {self._question.multiple} were considered."
            )
        if 0 < (failed := min(self._too_large(), default=0)) <= (answer.largest or 0):
            answer.caveats.append(f"Size {failed} ran out of memory on this machine.")
        return answer

    def verify(self, answer: Fit) -> None:
        """Run the largest size, and put what was measured beside what was predicted."""
        if not (size := answer.largest):
            return
        if size not in self._traces and not self._try(size):
            _print_output(self._failures[size])
            answer.verified = False
            answer.caveats.append(f"The run at size {size} failed: its error is above.")
            return
        measured = measured_peak(self._traces[size], answer.device)
        (row,) = (row for row in answer.predictions if row.size == size)
        row.measured_bytes = measured
        excess = measured - row.peak_allocated_bytes
        answer.verified = row.needed_bytes + excess <= (answer.budget_bytes or 0)

    def _first_runs(self) -> None:
        for size in _FIRST_SIZES:
            ran = self._try(size)
            if len(self._traces) >= FEWEST_RUNS or self._too_large():
                break
            if not ran and (self._traces or not self._may_need_more(size)):
                break
        for size in range(1, min(self._too_large(), default=0)):
            if len(self._traces) < FEWEST_RUNS and size not in {*self._traces, *self._failures}:
                self._try(size)
        if len(self._traces) < FEWEST_RUNS:
            raise self._failed(max(self._failures))

    def _may_need_more(self, size: int) -> bool:
        """An error that is the same at two sizes is not about the size."""
        earlier = self._failures.get(size // 2)
        return not earlier or earlier.output != self._failures[size].output

    def _next_size(self, answer: Fit | Unpredictable) -> int | None:
        largest = max(self._traces)
        if isinstance(answer, Unpredictable):
            return next((n for n in (4 * largest, 2 * largest) if self._may_fit(n)), None)
        wanted = max([answer.largest or 0, *self._question.at]) // _FARTHEST
        return min(16 * largest, 1 << (wanted - 1).bit_length()) if wanted > largest else None

    def _may_fit(self, size: int) -> bool:
        """By a straight line through the runs. A trial beyond the budget may fill the machine."""
        smallest, largest = min(self._traces), max(self._traces)
        slope = (self._peak(largest) - self._peak(smallest)) / (largest - smallest)
        expected = self._peak(largest) + slope * (size - largest)
        limit = self._question.budget or math.inf
        if self._devices(largest) == ["cpu"]:  # a card refuses what it cannot hold
            limit = min(limit, psutil.virtual_memory().available / 2)
        return expected <= limit

    def _devices(self, size: int) -> list[str]:
        names = device_names(self._traces[size])
        return [name for name in names if not name.startswith("cpu")] or names

    def _peak(self, size: int) -> int:
        peaks = (measured_peak(self._traces[size], name) for name in self._devices(size))
        return max(peaks, default=0)

    def _fit(self) -> Fit | Unpredictable:
        try:
            return fit(dict(sorted(self._traces.items())[-_FITTED_RUNS:]), self._question)
        except Unpredictable as error:
            return error

    def _try(self, size: int) -> bool:
        result = self._trial(size)
        if isinstance(result, Failure):
            self._failures[size] = result
        else:
            self._traces[size] = result
        return size in self._traces

    def _too_large(self) -> list[int]:
        return [size for size, failure in self._failures.items() if failure.out_of_memory]

    def _failed(self, size: int) -> OpscopeError:
        failure = self._failures[size]
        _print_output(failure)
        if failure.out_of_memory:
            return OpscopeError(
                f"size {size} ran out of memory, and a fit needs {FEWEST_RUNS} sizes that run:"
                " give smaller --sizes, or see what fills memory with `opscope run`"
            )
        return OpscopeError(
            f"the program failed at size {size} with status {failure.status}: mend the error above,"
            " or give --sizes that it accepts"
        )


def _print_output(failure: Failure) -> None:
    for line in failure.output.splitlines():
        print(printable(line), file=sys.stderr)
