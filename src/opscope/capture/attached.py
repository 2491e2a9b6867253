"""Record a process that `opscope attach` has woken, for as long as that command wants.

The two talk through a private folder. The command holds a lock on one file in it, so the recording
ends however the command does. Each process keeps its state there, in a file named after its pid.
"""

from __future__ import annotations

import fcntl
import json
import os
import sys
import threading
import time
import traceback
from _thread import allocate_lock, get_ident, start_new_thread
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from opscope.capture import engine, lifecycle, sources
from opscope.capture.collector import other_threads
from opscope.capture.faults import contained
from opscope.capture.holders.autograd import in_backward
from opscope.capture.holders.existing import name_holders
from opscope.capture.host import meter
from opscope.capture.pending_call import PendingCall
from opscope.capture.session import Session
from opscope.common.errors import OpscopeError
from opscope.log.notes.program import Detached
from opscope.log.settings import Settings

_POLL_SECONDS = 0.05
_PATIENCE, _PATIENCE_WHILE_BUSY = 1.0, 30.0  # seconds for which the main thread is awaited
_OURS = ("opscope.capture.", "opscope.check.")
_SEARCHING = ("opscope.capture.session", "opscope.capture.holders.", "opscope.capture.host.")

_recording: _Recording | None = None
_starting = allocate_lock()


def serve(request: dict[str, Any]) -> None:
    """Runs on a thread of its own. The caller reports any exception to the command."""
    global _recording
    engine.load("native")  # the other one sees only the thread that starts it
    for observer in lifecycle.OBSERVERS:  # so that the program does not wait for them
        import_module(observer)
    recording = _Recording(request)
    with _starting:
        if lifecycle.current:
            path = lifecycle.current.settings.path
            raise OpscopeError(f"it is already being recorded to {path}: use opscope top on that")
        if not recording.is_wanted():
            return
        _recording = recording
        _SafeCall(recording.start).run()
    if not lifecycle.current:
        raise OpscopeError("it could not start to record: its own stderr says why")
    recording.watch()


class _Recording:
    def __init__(self, request: dict[str, Any]) -> None:
        self._request, self._folder = request, Path(request["folder"])
        self._settings = Settings(**request["settings"])
        self._stopping = _SafeCall(self._stop)
        self._has_its_steps = False

    def is_wanted(self) -> bool:
        try:
            with open(self._folder / "lock") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def _report(self, state: str) -> None:
        with suppress(OSError):  # the command has gone
            (self._folder / str(os.getpid())).write_text(json.dumps({"state": state}))

    def _session(self) -> Session | None:
        session = lifecycle.current
        return session if session and session.settings.path == self._settings.path else None

    def start(self) -> None:
        sources.loaded_by_ns = self._request["started_ns"]
        meter.forked_earlier = self._request["forked"]
        lifecycle.start(self._settings, automatic=True)
        if session := self._session():
            contained(name_holders)(session)
            session.on_step.append(self._on_step)
            _follow_forks()

    def _on_step(self) -> None:
        session, steps = self._session(), self._request["steps"]
        if session and steps and session.step >= steps and not self._has_its_steps:
            self._has_its_steps = True
            self._start_no_more_work()
            self._stopping.schedule(eager=True)

    def _start_no_more_work(self) -> None:
        """A scan on one thread must not outlast the stop on another, which waits for it."""
        if session := self._session():
            session.requests.clear()
            session.on_step.clear()

    def _stop(self) -> None:
        if session := self._session():
            session.write_note(Detached(), site=0)
            meter.forked_earlier = False
            lifecycle.stop()

    def watch(self) -> None:
        self._report("recording")
        while lifecycle.current and self.is_wanted() and not self._has_its_steps:
            time.sleep(_POLL_SECONDS)
        while lifecycle.current and not self._session():  # the program is recording itself
            time.sleep(_POLL_SECONDS)
        self._start_no_more_work()
        self._stopping.run()
        self._report("has its steps" if self._has_its_steps else "done")

    def watch_in_child(self) -> None:
        if self._session():
            self._stopping = _SafeCall(self._stop)
            start_new_thread(self.watch, ())


@cache
def _follow_forks() -> None:
    """A forked child goes on recording, so it needs a thread to stop it. This runs after that."""

    def in_child() -> None:
        global _starting
        _starting = allocate_lock()
        if _recording:
            _recording.watch_in_child()

    os.register_at_fork(after_in_child=contained(in_child))


class _SafeCall:
    """One call, made by the main thread between two of its bytecodes if it runs any.

    Another thread could read tensors and autograd nodes while an operator is changing them.
    """

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = contained(function)
        self._unclaimed, self._done = allocate_lock(), False
        self._eager = False
        self._pending, self._queued = PendingCall(self._on_main_thread), 0
        self._set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame

    def schedule(self, eager: bool = False) -> None:
        """`eager` tries again at once if the moment is wrong, which slows the program meanwhile."""
        self._eager |= eager
        self._queued += self._pending.queue()

    def _on_main_thread(self) -> None:
        compiler = self._set_eval_frame(None)
        try:
            self._queued -= 1
            busy = _busy_threads(_OURS) | ({get_ident()} if in_backward() else set())
            if not busy:
                self._call()
            elif self._eager and busy == {get_ident()} and not self._unclaimed.locked():
                self.schedule()
        finally:
            self._set_eval_frame(compiler)

    def _call(self) -> None:
        if self._unclaimed.acquire(blocking=False):
            try:
                self._function()
            finally:
                self._done = True

    def run(self) -> None:
        began = time.monotonic()
        while not self._done:
            if self._queued <= 0:
                self.schedule()
            time.sleep(_POLL_SECONDS / 10)
            busy = _busy_threads((*_OURS, "torch.autograd"))
            if time.monotonic() - began > (_PATIENCE_WHILE_BUSY if busy else _PATIENCE):
                self._call()


def _busy_threads(on_main: tuple[str, ...]) -> set[int]:
    """The main thread if it is in one of these packages, and any other that is searching.

    Other threads may spend their whole lives under a function of ours, as a rank's watcher does.
    """
    main, stacks = threading.main_thread().ident, other_threads()
    stacks[get_ident()] = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return {
        thread
        for thread, stack in stacks.items()
        for name in _modules(stack)
        if name.startswith(on_main if thread == main else _SEARCHING)
    }


def _modules(stack: list[FrameType]) -> Iterator[str]:
    """Those on a stack, apart from the code that asks and from what a worker was forked under."""
    for frame in stack:
        name = str(frame.f_globals.get("__name__"))
        if name == "multiprocessing.popen_fork":
            return
        if name not in (__name__, PendingCall.__module__):
            yield name
