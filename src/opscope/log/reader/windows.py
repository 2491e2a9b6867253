"""A long log as a window that moves forward, for work that needs many whole steps at once."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from opscope.log.reader.events import LogReader
from opscope.log.reader.fold import keep_blocks
from opscope.log.reader.spans import Span, fill, join
from opscope.trace.model import NEVER, Process, Trace

WINDOW_OPS = 2**18


class MovingWindow:
    """Of what went before, it has the live blocks, with their first and last uses and values."""

    def __init__(self, process: Process) -> None:
        self._process, self._reader = process, LogReader(Path(process.folder))
        self._coming = self._reader.spans()
        self._next = next(self._coming, None)
        self._summary: list[Span] = []
        self._whole: list[Span] = []

    def read(self, begin_ns: int) -> tuple[Trace, bool]:
        """The events from about that time on, and whether they reach the end of the log."""
        self._summarise_before(begin_ns)
        while self._next and self._count_ops_after(begin_ns) < WINDOW_OPS:
            if self._next.after_gap:
                self._summary, self._whole = [], []
            self._whole.append(self._next)
            self._next = next(self._coming, None)
            self._summarise_before(begin_ns)
        trace = replace(self._reader.definitions.trace, processes=[self._process])
        spans = [replace(span, tables=dict(span.tables)) for span in self._summary + self._whole]
        fill(trace, join(spans) if spans else self._reader.empty_span())
        return trace, not self._next

    def _count_ops_after(self, begin_ns: int) -> int:
        return sum(int((span.ops.begin_ns >= begin_ns).sum()) for span in self._whole)

    def _summarise_before(self, begin_ns: int) -> None:
        """One volume before that time stays whole."""
        while len(self._whole) > 1 and self._whole[1].end_ns < begin_ns:
            span = join([*self._summary, self._whole.pop(0)])
            live, no_ops = span.blocks.free_ns == NEVER, np.zeros(len(span.ops), bool)
            self._summary = [keep_blocks(span, live, no_ops)]
