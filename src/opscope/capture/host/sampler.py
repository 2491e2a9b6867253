"""Decide when this process samples its host memory.

A check is a sample that the program's own progress asks for: a count of steps or of allocations, or
a new height of memory. Only checks lead to tracing, so a busy machine gets the same verdict. Timed
samples fill in the curve between them.
"""

from __future__ import annotations

import sys
import threading
import time
from typing import Any

from opscope.capture import patches
from opscope.capture.holders.search import collector_undisturbed
from opscope.capture.host import system
from opscope.capture.host.copies import Copies
from opscope.capture.host.meter import Meter
from opscope.capture.host.samples import SampleFile
from opscope.capture.host.tracing import Tracing
from opscope.capture.session import Session
from opscope.log import contract, host

_TIMER_NS = 500_000_000
_FIRST_ALLOCATIONS, _MOST_ALLOCATIONS = 32, 2**18  # between two checks
_MOST_STEPS = 256
# The next check comes when progress has grown by one part in so many.
_PARTS_WHILE_LEVEL, _PARTS_WHILE_RISING = 1, 24
_LEAST_RISE = 2**18
_CHECKS_AFTER_A_RISE, _MOST_SKIPPED = 8, 3
# Counting malloc's free chunks is slow in a fragmented heap.
_FREE_SECONDS, _CPU_SHARE = 0.5, 0.004

_sampler: Sampler | None = None


def attach(session: Session) -> None:
    global _sampler
    if session.engine_name != "native":
        return
    _sampler = sampler = Sampler(session)
    session.cleanup.callback(sampler.close)
    session.requests["host"] = sampler.check
    session.requests["host_timer"] = sampler.on_timer
    session.on_step.append(sampler.on_step)
    session.on_stop.append(sampler.on_stop)
    # A DataLoader worker asks this once for each batch, outside the user's code.
    watchdog = getattr(sys.modules.get("torch.utils.data._utils.worker"), "ManagerWatchdog", None)
    patches.after(session, watchdog, "is_alive", _on_batch)
    sampler.check()


def _on_batch(watchdog: object) -> None:
    if _sampler:
        _sampler.on_batch()


class Sampler:
    def __init__(self, session: Session) -> None:
        self._session = session
        engine: Any = session.engine
        engine.host_start()
        self._engine = engine
        self._meter = Meter(session)
        self._tracing = Tracing(session, self._meter)
        self._copies = Copies(session)
        files = session.files
        self._file = SampleFile(
            files.folder / host.OWN_SAMPLES, files.quota_bytes * contract.SHARES
        )
        self._busy = threading.Lock()
        self._batches = -1
        self._due_step = self._due_allocations = self._due_ns = 0
        self._base: int | None = None  # the lowest level since the last rise
        self._checks_since_rise = _CHECKS_AFTER_A_RISE
        self._extent = self._skipped = 0  # the most at any check, and checks since a sample
        self._began, self._spent = time.process_time(), 0.0

    @property
    def _steps(self) -> int:
        return max(self._session.step, self._batches)

    def on_batch(self) -> None:
        self._batches += 1
        self.on_step()

    def on_step(self) -> None:
        if self._steps >= self._due_step:
            self.check()
        elif self._engine.now() >= self._due_ns:
            self.on_timer()

    def on_timer(self) -> None:
        self._take(is_check=False)

    def check(self) -> None:
        self._take(is_check=True)

    def on_stop(self) -> None:
        self._take(is_check=True, last=True)

    def close(self) -> None:
        global _sampler
        _sampler = None
        self._tracing.close()
        self._engine.host_stop()
        self._file.close()

    def _take(self, is_check: bool, last: bool = False) -> None:
        if _sampler is not self or not self._busy.acquire(blocking=False):
            return
        try:
            # If this fails, the engine must not ask again at every allocation.
            self._engine.host_schedule(self._due_allocations + _MOST_ALLOCATIONS, 2**62)
            allowed = _FREE_SECONDS + _CPU_SHARE * (time.process_time() - self._began)
            if last or (self._spent < allowed and not (is_check and self._may_skip())):
                self._sample(is_check, last)
                self._due_ns = self._engine.now() + _TIMER_NS
            elif is_check:
                self._plan_next_check()
            else:
                self._due_ns = self._engine.now() + _TIMER_NS
            self._engine.host_schedule(self._due_allocations, self._due_ns)
        finally:
            self._busy.release()

    def _may_skip(self) -> bool:
        """Reading the kernel's counts costs far less than a sample.

        It does not show growth into the memory that malloc has kept, so some checks never skip.
        """
        extent = system.extent()
        is_level = extent < self._extent + _LEAST_RISE and not self._is_rising
        if is_level and self._skipped < _MOST_SKIPPED and not self._session.forked:
            self._skipped += 1
            return True
        self._extent, self._skipped = max(self._extent, extent), 0
        return False

    def _sample(self, is_check: bool, last: bool) -> None:
        began = time.thread_time()
        sample = self._meter.sample(self._steps, thorough=last and self._steps > 0)
        self._file.append(sample)
        self._spent += time.thread_time() - began
        level = sample.without_warm_up
        has_risen = self._base is not None and level >= self._base + _LEAST_RISE
        if is_check or has_risen:
            self._base = level if has_risen or self._base is None else min(self._base, level)
            self._checks_since_rise = 0 if has_risen else self._checks_since_rise + 1
            self._plan_next_check()
        if is_check and not self._meter.loading_code:
            with collector_undisturbed():
                self._tracing.on_check(sample, last)
                self._copies.on_check(sample, last)

    @property
    def _is_rising(self) -> bool:
        return self._checks_since_rise < _CHECKS_AFTER_A_RISE

    def _plan_next_check(self) -> None:
        steps, allocations = self._steps, self._engine.tensor_allocations()
        parts = _PARTS_WHILE_RISING if self._is_rising else _PARTS_WHILE_LEVEL
        # A check within a step must not put off the one at its end, which has no temporaries.
        due_step = steps + min(steps // parts + 1, _MOST_STEPS)
        self._due_step = min(due_step, self._due_step) if steps < self._due_step else due_step
        # Where there are steps, checks at their ends come first and put this one off.
        wait = allocations // (_PARTS_WHILE_LEVEL if steps else parts)
        due = allocations + min(max(wait, _FIRST_ALLOCATIONS), _MOST_ALLOCATIONS)
        is_waiting = allocations < self._due_allocations and not steps
        self._due_allocations = min(due, self._due_allocations) if is_waiting else due
