"""A fix for wasted memory, and what it would free. Each kind has a module that finds it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

import numpy as np

from opscope.analysis.timeline import Timeline, replay
from opscope.analysis.waste.edits.plans import Plan
from opscope.analysis.waste.lifetimes import Lifetimes
from opscope.analysis.waste.program import Program
from opscope.trace.sites import Frame
from opscope.trace.table import Column

_RANDOM = re.compile(
    r"rand|normal|uniform|bernoulli|dropout|multinomial|binomial|poisson|exponential|geometric"
    r"|cauchy|standard_gamma|dirichlet|rrelu|attention|lstm|gru|rnn"
)


@dataclass(eq=False)
class Savings:
    """With a fix, `size[i]` bytes would not be in use from `begin_ns[i]` to `end_ns[i]`."""

    begin_ns: Column
    end_ns: Column
    size: Column

    def __add__(self, other: Savings) -> Savings:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Savings(*map(np.concatenate, pairs))

    def covers(self, time_ns: int) -> Column:
        return (self.begin_ns <= time_ns) & (time_ns < self.end_ns)

    def lowered_peak(self, timeline: Timeline) -> int:
        real = self.begin_ns < self.end_ns
        gone = replay(self.begin_ns[real], self.end_ns[real], self.size[real])
        return timeline.peak_without(gone)


@dataclass(eq=False)
class Fix:
    kind: str
    cause: str  # which of its kind's wordings fits
    lifetimes: Lifetimes
    savings: Savings
    chosen: Column  # those of the lifetimes that it takes out of the peak
    plan: Plan | None = None  # None where the recording has no source
    floor: int = 0  # a level that moved code reaches in its new place
    last_use: Frame | None = None
    next_use: Frame | None = None
    freed: Frame | None = None
    ending: str = ""  # without `freed`: "collector", "return", "never", or unknown
    moved: list[Frame] = field(default_factory=list)  # the first and last line to move
    last_op: int = -1  # positions of the operators
    next_op: int = -1
    waited_ops: int = 0


def may_draw_random(program: Program, begin: int, end: int) -> bool:
    """Whether these operators may take random numbers, whose order a move would change."""
    names = np.unique(program.name(np.arange(begin, end)))
    return any(_RANDOM.search(program.trace.strings[name]) for name in names)
