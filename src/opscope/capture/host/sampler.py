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
from opscope.capture.host.meter import Meter
from opscope.capture.host.samples import SampleFile
from opscope.capture.session import Session
from opscope.log import contract, host

_TIMER_NS = 500_000_000
_FIRST_ALLOCATIONS, _MOST_ALLOCATIONS = 32, 2**18  # between two checks
_MOST_STEPS = 256
# The next check comes when progress has grown by one part in so many.
_PARTS_WHILE_LEVEL, _PARTS_WHILE_RISING = 1, 24
_LEAST_RISE = 2**18
_CHECKS_AFTER_A_RISE = 4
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
        self._engine = engine
        self._engine.host_start()
        self._meter = Meter(session)
        part = session.part
        self._file = SampleFile(part.folder / host.OWN_SAMPLES, part.volume_bytes * contract.SHARES)
        self._busy = threading.Lock()
        self._batches = -1
        self._due_step = self._due_allocations = self._due_ns = 0
        self._base: int | None = None  # the lowest level since the last rise
        self._checks_since_rise = _CHECKS_AFTER_A_RISE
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
        self._engine.host_stop()
        self._file.close()

    def _take(self, is_check: bool, last: bool = False) -> None:
        if _sampler is not self or not self._busy.acquire(blocking=False):
            return
        try:
            # If this fails, the engine must not ask again at every allocation.
            self._engine.host_schedule(self._due_allocations + _MOST_ALLOCATIONS, 2**62)
            if last or self._spent < _FREE_SECONDS + _CPU_SHARE * (
                time.process_time() - self._began
            ):
                self._sample(is_check, last)
            elif is_check:
                self._due_allocations += _MOST_ALLOCATIONS
            self._due_ns = self._engine.now() + _TIMER_NS
            self._engine.host_schedule(self._due_allocations, self._due_ns)
        finally:
            self._busy.release()

    def _sample(self, is_check: bool, last: bool) -> None:
        began = time.thread_time()
        sample = self._meter.sample(self._steps, thorough=last and self._steps > 0)
        self._file.append(sample)
        self._spent += time.thread_time() - began
        if is_check or self._has_risen(sample):
            self._plan_next_check(sample)

    def _has_risen(self, sample: host.Sample) -> bool:
        level = sample.allocated - sample.warm_up
        return self._base is not None and level >= self._base + _LEAST_RISE

    def _plan_next_check(self, sample: host.Sample) -> None:
        level = sample.allocated - sample.warm_up
        self._checks_since_rise += 1
        if self._has_risen(sample):
            self._base, self._checks_since_rise = level, 0
        self._base = level if self._base is None else min(self._base, level)
        rising = self._checks_since_rise < _CHECKS_AFTER_A_RISE
        parts = _PARTS_WHILE_RISING if rising else _PARTS_WHILE_LEVEL
        self._due_step = sample.steps + min(sample.steps // parts + 1, _MOST_STEPS)
        # Where there are steps, checks at their ends come first and put this one off.
        wait = sample.allocations // (_PARTS_WHILE_LEVEL if sample.steps else parts)
        self._due_allocations = sample.allocations + min(
            max(wait, _FIRST_ALLOCATIONS), _MOST_ALLOCATIONS
        )
