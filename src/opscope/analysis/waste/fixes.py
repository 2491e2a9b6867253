"""A fix, and the replay that tells what it would save."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Flag, auto

import numpy as np

from opscope.analysis.timeline import Timeline, replay
from opscope.analysis.waste.holders import Holder
from opscope.trace.model import NEVER
from opscope.trace.sites import Frame
from opscope.trace.table import Column


@dataclass(eq=False)
class Spans:
    """With a fix, `size[i]` bytes would not be in use from `begin_ns[i]` to `end_ns[i]`."""

    begin_ns: Column
    end_ns: Column
    size: Column

    def __add__(self, other: Spans) -> Spans:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Spans(*map(np.concatenate, pairs))

    def covers(self, time_ns: int) -> Column:
        return (self.begin_ns <= time_ns) & (time_ns < self.end_ns)

    def lowered_peak(self, timeline: Timeline) -> int:
        real = self.begin_ns < self.end_ns
        gone = replay(self.begin_ns[real], self.end_ns[real], self.size[real])
        return int((timeline.highest(np.append(gone.times, NEVER)) - gone.levels).max())


class Fact(Flag):
    """What the wording of advice turns on."""

    NONE = 0
    ONLY_MADE = auto()  # no later statement uses it
    PILED_UP = auto()  # the results of several runs of the line are kept together
    LOADED = auto()  # by `torch.load`, into a dict that holds more than tensors
    LAST_USE_IN_LOOP = auto()
    NEXT_USE_IN_LOOP = auto()
    FREED_ON_RETURN = auto()
    LIVE_AT_END = auto()
    UNUSED_GRAPH = auto()
    OVERWRITTEN = auto()


@dataclass(eq=False)
class Fix:
    kind: str
    holder: Holder
    process: int
    spans: Spans
    blocks: Column  # the rows that it takes out of the peak
    floor: int = 0  # a level that moved code reaches in its new place
    last_use: Frame | None = None
    next_use: Frame | None = None
    freed: Frame | None = None
    moved: list[Frame] = field(default_factory=list)  # the first and last line to move
    last_op: int = -1  # rows of the operators
    next_op: int = -1
    layout: int = 0  # of the largest tensor
    waited_ops: int = 0
    facts: Fact = Fact.NONE
