"""Record a process that `opscope attach` has woken, for as long as that command wants.

The two talk through a private folder. The command holds a lock on one file in it, so the recording
ends however the command does. Each process keeps its state there, in a file named after its pid.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import sys
import time
import traceback
from _thread import allocate_lock, get_ident, start_new_thread
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from opscope.capture import engine, lifecycle, sources
from opscope.capture.engine import Block
from opscope.capture.faults import contained
from opscope.capture.holders.autograd import Autograd, in_backward
from opscope.capture.holders.search import Search, collector_undisturbed
from opscope.capture.holders.source import Sources
from opscope.capture.pending_call import PendingCall
from opscope.capture.session import Session
from opscope.common.errors import OpscopeError
from opscope.log.codes import Origin
from opscope.log.settings import Settings

_POLL_SECONDS = 0.05
_PATIENCE, _PATIENCE_WHILE_BUSY = 1.0, 30.0  # seconds for which the main thread is awaited
_OURS = ("opscope.capture.", "opscope.check.")
_MAX_HOLDERS = 100
_MANY = 16  # tensors in one container, which then share its path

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
        lifecycle.start(self._settings, automatic=True)
        if session := self._session():
            _name_holders(session)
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
        if self._session():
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
            busy = _threads_in(_OURS) | ({get_ident()} if in_backward() else set())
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
            busy = _threads_in((*_OURS, "torch.autograd"))
            if time.monotonic() - began > (_PATIENCE_WHILE_BUSY if busy else _PATIENCE):
                self._call()


def _threads_in(packages: tuple[str, ...]) -> set[int]:
    """Those that are running code from these packages, apart from the code that asks."""
    asking = __name__, PendingCall.__module__
    return {
        thread
        for thread, top in sys._current_frames().items()
        for frame, _ in traceback.walk_stack(top)
        if (name := str(frame.f_globals.get("__name__"))).startswith(packages)
        and name not in asking
    }


@contained
def _name_holders(session: Session) -> None:
    """The tensors from before have no line, so say what holds them: as a category, or a module."""
    keys: list[int] = []
    with (
        collector_undisturbed(),
        session.muted(),
        Autograd(session.engine) as autograd,
        Search(autograd, Sources(), (torch.Tensor,), lambda t: keys.append(id(t))) as search,
    ):
        search.walk_users_names()
        search.walk_other_frames()
        walk, engine = search.walk, session.engine
        siblings = Counter(map(walk.parents.get, keys))
        paths: dict[int, str] = {}
        held: dict[str, list[tuple[int, Block]]] = defaultdict(list)
        serials = set()
        for key in keys:
            engine.tag(walk.seen[key], 0, 0, True)  # Python had no object for what a graph saved
            block = Block(*found) if (found := engine.block_of(walk.seen[key])) else None
            if block and block.origin == Origin.EARLIER and block.serial not in serials:
                serials.add(block.serial)
                parent = walk.parents.get(key)
                same = parent if parent and siblings[parent] >= _MANY else key
                if same not in paths:
                    paths[same] = search.path(key).text
                path = paths[same]
                name = re.split(r"\.|\[| -> ", path)[0] if block.category else path
                held[name].append((key, block))

        def size(name: str) -> int:
            return sum(block.size for _, block in held[name])

        for name in sorted(held, key=size, reverse=True)[:_MAX_HOLDERS]:
            for key, block in held[name]:
                if not block.category:
                    engine.tag(walk.seen[key], session.files.label(f"held by {name}"), 0, True)
                elif not block.module:
                    engine.tag(walk.seen[key], block.category, session.files.module(name, ""), True)
