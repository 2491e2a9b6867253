"""One process's recording in progress: its engine, its files, and what observers add to it."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from opscope.capture import custom_ops
from opscope.capture import engine as engines
from opscope.capture.faults import contained
from opscope.capture.log_files import LogFiles, disk_budget
from opscope.capture.names import Names
from opscope.capture.tensors import sparse_parts, tensors_in
from opscope.common.paths import Owner, owner
from opscope.common.secrets import mask_command, mask_text
from opscope.log import contract
from opscope.log.notes import Note
from opscope.log.notes.process import Caveat, Features
from opscope.log.notes.program import Pause, Uncaught
from opscope.log.settings import Settings, parse_steps

_MAX_FRAMES = 50
_SHORTEST_PAUSE_NS = 5_000_000
_BYTES_A_PAUSE = 2**13  # far more than its note takes, as other notes matter more


class _ThreadState(threading.local):
    scope = ""
    submitter = 0  # the site on another thread that asked for this one's work


class Session:
    def __init__(self, settings: Settings, automatic: bool, inherited: list[int] | None) -> None:
        self.settings = settings
        self.automatic = automatic  # begun by `opscope run`, and not by the program
        self.forked = inherited is not None
        self.engine_name, self.engine, features = engines.load(settings.engine)
        self.features = list(features)
        self.step = 0  # the number of the step in progress
        self.closed = False

        # Observers extend these in their `attach(session)`.
        self.requests: dict[str, Callable[[], None]] = {}  # what the engine may ask for, by name
        self.on_step: list[Callable[[], None]] = []  # after each step
        self.on_stop: list[Callable[[], None]] = []  # while the log is still open
        self.cleanup = contextlib.ExitStack()  # undoes their changes: at stop, and after a fork
        self.driver_bytes: Callable[[int], int] = lambda device: -1
        self.take_levels = self.engine.take_levels

        self._step_source: str | None = None
        self._possible_end: tuple[int, list[tuple[int, int, int]]] | None = None
        self._detailed = parse_steps(settings.steps) if settings.steps else None
        self._thread = _ThreadState()
        self._max_size, spare_bytes = disk_budget(settings.path, settings.max_size)
        self.files = LogFiles(settings.path, self._max_size, self.engine.fail)
        self._pauses_left = self.files.quota_bytes // _BYTES_A_PAUSE
        self._names = Names(self.files.quota_bytes, self.caveat)
        self.write_meta()
        folder, files = os.fsencode(self.files.folder), self.files
        self.engine.start(
            folder, files.quota_bytes, spare_bytes, files.clock_offset, inherited, self._serve
        )
        self._choose_detail()
        custom_ops.observe("recording", settings.level == "ops")
        self.cleanup.callback(custom_ops.observe, "recording", False)

    def write_meta(self) -> None:
        self.files.write_meta(
            {
                "pid": os.getpid(),
                "parent_pid": os.getppid(),
                "host": socket.gethostname(),
                "command": mask_command(sys.orig_argv),
                "python": sys.version.split()[0],
                "torch": torch.__version__,
                "engine": self.engine_name,
                "level": self.settings.level,
                "steps": self.settings.steps,
                "check": self.settings.check,
                "max_size": self._max_size,
                "features": self.features,
            }
        )

    def add_features(self, rows: list[dict[str, Any]]) -> None:
        """Store more rows of the negotiated table, as when a device comes into use."""
        self.features += rows
        self.write_note(Features(rows), site=0)

    @contained
    def _serve(self, request: str) -> None:
        if handler := self.requests.get(request):
            self._timed(handler)

    def _timed(self, task: Callable[[], None]) -> None:
        """Note opscope's own long tasks, so that their time is not blamed on the program."""
        began = time.monotonic_ns()
        task()
        duration = time.monotonic_ns() - began
        if duration >= _SHORTEST_PAUSE_NS and self._pauses_left:
            self._pauses_left -= 1
            self.write_note(Pause(duration, getattr(task, "__module__", "")), site=0)

    def write_note(self, note: Note, site: int | None = None) -> None:
        """Log one of `opscope.log.notes`, by default at the caller's site."""
        site = self.engine.site() if site is None else site
        self.files.write_note(note, self.engine.now() or self.files.now(), site or 0)

    def caveat(self, text: str) -> None:
        """A sentence for the report, on what this recording lacks."""
        self.write_note(Caveat(text), site=0)

    @contained
    def note_exception(self, error: BaseException) -> None:
        """Log the exception that ended the recorded code."""
        stack = [
            (frame.f_code.co_filename, line or 0, frame.f_code.co_name)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if owner(frame.f_code.co_filename) != Owner.RUNTIME
        ]
        message = mask_text(str(error))
        self.write_note(Uncaught(type(error).__name__, message, stack[::-1][:_MAX_FRAMES]), site=0)

    @contained
    def end_step(self, source: str) -> None:
        if self._step_source == "explicit" and source != "explicit":
            return
        if source != self._step_source:
            self._step_source, self.step = source, 0
        levels = self.take_levels() or []
        if self._possible_end:  # it was no end, so its peaks belong to this step
            peaks = {device: peak for device, _, peak in self._possible_end[1]}
            levels = [
                (device, now, max(peak, peaks.get(device, 0))) for device, now, peak in levels
            ]
            self._possible_end = None
        self._write_step(source, self.engine.now(), levels)
        if self._detailed:
            self._choose_detail()
        for callback in self.on_step:
            self._timed(contained(callback))

    def note_possible_end(self) -> None:
        """An optimizer's step may have ended here. Only what follows can tell."""
        if self._step_source == "optimizer" and not self._possible_end:
            levels = self.take_levels() or []
            self._possible_end = self.engine.now(), levels

    def confirm_possible_end(self) -> None:
        if self._possible_end:
            self._write_step("optimizer", *self._possible_end)
            self._possible_end = None

    def _write_step(self, source: str, time_ns: int, levels: list[tuple[int, int, int]]) -> None:
        code = contract.STEP_SOURCES.index(source)
        self.files.write_steps(
            (time_ns, self.step, allocated, peak, self.driver_bytes(device), device, code)
            for device, allocated, peak in levels
        )
        self.step += 1

    def _choose_detail(self) -> None:
        chosen = not self._detailed or any(self.step in steps for steps in self._detailed)
        self.engine.record_operators(self.settings.level == "ops" and chosen)

    def mark(self, name: str) -> None:
        self.engine.mark(self.files.label(self._names.bounded(name)))

    @contextlib.contextmanager
    def scope(self, name: str) -> Iterator[None]:
        outer = self._thread.scope
        self._set_scope(f"{outer}/{name}" if outer else name)
        try:
            yield
        finally:
            self._set_scope(outer)

    def _set_scope(self, path: str) -> None:
        self._thread.scope = path
        if self.closed:  # the engine may be making another recording, with other numbers
            return
        label = self.files.label(self._names.bounded(path)) if path else 0
        submitter = self._thread.submitter
        self.engine.set_scope(self.files.submitted(submitter, label) if submitter else label)

    def submitting_site(self) -> int:
        """Work that submits more work passes its own submitter on, so that sites stay few."""
        return 0 if self.closed else self._thread.submitter or self.engine.site() or 0

    @contained
    def work_for(self, submitter: int) -> int:
        """Give this thread's events the site that asked for them. Returns the one before."""
        outer, self._thread.submitter = self._thread.submitter, submitter
        self._set_scope(self._thread.scope)
        return outer

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """For opscope's own use of torch, which is neither recorded nor hooked."""
        self.engine.mute(True)
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                yield
        finally:
            self.engine.mute(False)

    def tag(self, value: Any, category: str, module: int = 0, earlier: bool = False) -> int:
        """Give a category to the tensors in `value`. Returns a module that they had, or 0."""
        return self._tag_tensors(tensors_in(value), self.files.label(category), module, earlier)

    @contained
    def label(self, value: Any, name: str) -> None:
        number = self.files.label(self._names.bounded(name), by_user=True)
        self._tag_tensors(tensors_in(value, attributes=True), number, 0, False)

    def _tag_tensors(self, tensors: Iterable[Any], label: int, module: int, earlier: bool) -> int:
        found = 0
        for tensor in tensors:
            had = self.engine.tag(tensor, label, module, earlier)
            found = found or had or 0
            if had is None:
                with self.muted():
                    parts = sparse_parts(tensor)
                for part in parts:
                    self.engine.tag(part, label, module, earlier)
        return found

    def close(self) -> None:
        try:
            for callback in self.on_stop:
                contained(callback)()
            contained(self.cleanup.close)()
        finally:
            self.closed = True
            self.engine.stop()
            self.files.close()

    def abandon(self) -> None:
        """Let go of the parent's recording, in a forked child."""
        self.closed = True
        self.files.abandon()
        self.engine.stop()
        contained(self.cleanup.close)()
