"""Find the line that made a write which no operator shows: NumPy's, or a raw pointer's.

While a wire is armed, its test runs after each line of the user's code on that thread. That is
slow, so it has a budget of time. Without it a finding is the same, less this line.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from opscope.capture.faults import contained
from opscope.capture.hooks.stack import Line, user_line
from opscope.common.paths import Owner, owner

_ALLOWANCE = 1.5  # seconds of CPU: at the start, and after a finding that lacks a line
_SHARE = 0.03  # of the time that passes, on top of that

Test = Callable[[], bool | None]  # True trips the wire, and None takes it away


class Wire:
    def __init__(self, armed: dict[Wire, Test]) -> None:
        self._armed = armed  # which alone holds its test, and so whatever that refers to
        self.line: Line | None = None  # the one that tripped it

    @property
    def armed(self) -> bool:
        return self in self._armed

    def disarm(self) -> None:
        self._armed.pop(self, None)


class _Thread(threading.local):
    running: Line | None = None
    returned: Line | None = None  # where a function of the user's last returned
    lines = 0  # counts those that were followed
    following = False

    def __init__(self) -> None:
        self.armed: dict[Wire, Test] = {}


class Tripwires:
    def __init__(self, native: Any) -> None:
        self._native = native
        self.thread = _Thread()
        self._files: dict[str, bool] = {}
        self._credit, self._began = _ALLOWANCE, time.monotonic()

    def arm(self, test: Test) -> Wire:
        """The wire is left unarmed if lines cannot be followed now."""
        thread = self.thread
        wire = Wire(thread.armed)
        if self._native and self._has_credit():
            if not thread.following:
                began = time.thread_time()
                thread.following = self._native.follow_lines(self._on_line, self._files)
                thread.running = user_line()
                self._credit -= time.thread_time() - began
            if thread.following:
                thread.armed[wire] = test
        return wire

    def renew(self) -> None:
        self._credit = max(self._credit, _ALLOWANCE - _SHARE * (time.monotonic() - self._began))

    def close(self) -> None:
        """Other threads stop at their next line."""
        self._credit = -float("inf")
        self._stop()

    def _has_credit(self) -> bool:
        return self._credit + _SHARE * (time.monotonic() - self._began) > 0

    @contained
    def _on_line(self, frame: FrameType, returning: bool) -> None:
        file, thread = frame.f_code.co_filename, self.thread
        if not self._files.setdefault(file, owner(file) == Owner.USER):
            return
        began = time.thread_time()
        thread.lines += 1
        for wire, test in list(thread.armed.items()) if self._has_credit() else ():
            tripped = test()
            if tripped is not False:
                wire.line = thread.running if tripped else None
                wire.disarm()
        thread.running = file, frame.f_lineno or 0
        if returning:
            thread.returned = thread.running
            thread.running = user_line(frame.f_back) if frame.f_back else None
        if not thread.armed or not self._has_credit():
            self._stop()
        self._credit -= time.thread_time() - began

    def _stop(self) -> None:
        thread = self.thread
        thread.armed.clear()
        if thread.following:
            thread.following = self._native.follow_lines(None, self._files)
