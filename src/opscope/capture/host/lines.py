"""Follow the user's lines for a few steps, and see during which of them some levels rise."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from opscope.capture.faults import contained
from opscope.capture.holders.roots import is_users

_RISES = 4  # of one line, to show that it recurs
_MAX_LINES, _MAX_SECONDS = 200_000, 2.0  # of CPU, in reading the gauges

FileLine = tuple[str, int]


@dataclass
class Gauge:
    """A level, and its changes by line. `read` gives None once it has no more meaning."""

    measure: str
    path: str
    read: Callable[[], int | None]
    least: int = 1  # a smaller change is no rise
    enough: int = 1  # the growth after which it need not be read any more
    level: int | None = None
    growth: Counter[FileLine] = field(default_factory=Counter)
    rises: Counter[FileLine] = field(default_factory=Counter)
    total: int = 0

    def update(self, line: FileLine | None) -> None:
        before, self.level = self.level, self.read()
        if line and before is not None and self.level is not None and self.level != before:
            self.growth[line] += self.level - before
            self.rises[line] += self.level >= before + self.least
            self.total += self.level - before

    def is_done(self, earlier_total: int) -> bool:
        if self.level is None:
            return True
        grown = self.total - earlier_total
        return grown >= self.enough and max(self.rises.values(), default=0) >= _RISES


class LineTracer:
    """It follows the thread that made it, and calls `on_done` once, on that thread or at `stop`."""

    def __init__(
        self, engine: Any, gauges: list[Gauge], on_done: Callable[[LineTracer], None]
    ) -> None:
        self._engine, self._on_done = engine, on_done
        self._lines, self._spent = 0, 0.0
        self.gauges = gauges
        self.ran_operators: set[FileLine] = set()
        self.active = True
        self._thread = threading.get_ident()
        self._files: dict[str, bool] = {}
        # Each gauge's total at the time that a line first began.
        self._totals: dict[FileLine | None, list[int]] = {}
        self._running: FileLine | None = None
        self._allocations = 0
        # A debugger or a coverage tool that traces this thread is not displaced.
        self._following = engine.follow_lines(self._on_line, self._files)
        if not self._following:
            self.stop()

    @property
    def lines(self) -> list[FileLine]:
        """Those that have run."""
        return [line for line in self._totals if line]

    def stop(self) -> None:
        # Another thread lets go at its own next line.
        if self._following and threading.get_ident() == self._thread:
            self._following = self._engine.follow_lines(None, self._files)
        if self.active:
            self.active = False
            self._on_done(self)
            self.gauges = []

    @contained
    def _on_line(self, frame: FrameType, returning: bool) -> None:
        file = frame.f_code.co_filename
        if not self.active:
            self.stop()
        elif self._files.setdefault(file, is_users(file)):
            began = time.thread_time()
            self._end_line()
            self._running = _users_line(frame.f_back) if returning else (file, frame.f_lineno or 0)
            self._lines += 1
            self._spent += time.thread_time() - began
            if self._has_seen_enough() or self._lines > _MAX_LINES or self._spent > _MAX_SECONDS:
                self.stop()

    def _has_seen_enough(self) -> bool:
        """Growth counts between two runs of one line, so that a step's temporaries cancel out."""
        totals = self._totals.setdefault(self._running, [gauge.total for gauge in self.gauges])
        return all(map(Gauge.is_done, self.gauges, totals))

    def _end_line(self) -> None:
        for gauge in self.gauges:
            gauge.update(self._running)
        before, self._allocations = self._allocations, self._engine.tensor_allocations()
        if self._running and before != self._allocations:
            self.ran_operators.add(self._running)


def _users_line(frame: FrameType | None) -> FileLine | None:
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno or 0) if frame else None
