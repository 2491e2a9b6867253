"""Start and stop this process's recording, through forks and every way of exiting."""

from __future__ import annotations

import atexit
import json
import os
import sys
import traceback
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

from opscope.capture import patches
from opscope.capture.faults import contained, say_once
from opscope.capture.session import Session
from opscope.log.notes.program import Exec
from opscope.log.settings import VARIABLE, Settings

# Each has `attach(session)`. Devices come first, so that their blocks are known to the rest.
OBSERVERS = (
    "opscope.capture.devices",
    "opscope.capture.modules",
    "opscope.capture.optimizers",
    "opscope.capture.loaders",
    "opscope.capture.threads",
    "opscope.capture.compiling",
    "opscope.capture.ranks",
    "opscope.capture.saves",
    "opscope.capture.escapes",
    "opscope.capture.garbage",
    "opscope.capture.sources",
    "opscope.capture.shared_memory",
    "opscope.capture.nan_reads",
    "opscope.capture.values",
    "opscope.capture.holders",
    "opscope.capture.host.sampler",
)
_CHECKER = "opscope.check"

current: Session | None = None
_suspended: Settings | None = None  # `opscope run`'s, while the program makes its own recording
_parent_addresses: list[int] = []


def start(settings: Settings, automatic: bool = False, inherited: list[int] | None = None) -> None:
    global current, _suspended
    _install_handlers()
    if current:
        _suspended = current.settings
        _close()
    try:
        current = session = Session(settings, automatic, inherited)
    except OSError as error:
        say_once(
            f"not recording, and the program goes on: cannot write to {settings.path}: {error}"
        )
        return
    except (AttributeError, ImportError, TypeError) as error:  # as with a torch that has changed
        say_once(f"not recording, and the program goes on: this torch is not supported: {error!r}")
        return
    patches.replace(session, os, "_exit", _closing_before_exit)
    for name in ("execv", "execve"):  # the other forms call these
        patches.replace(session, os, name, _closing_before_exec)
    checked = settings.check or settings.watch
    for name in (*OBSERVERS, *([_CHECKER] if checked else [])):
        _attach(name, session)


def start_from_environment() -> None:
    start(Settings(**json.loads(os.environ[VARIABLE])), automatic=True)


@contained
def _attach(observer: str, session: Session) -> None:
    import_module(observer).attach(session)


def stop() -> None:
    global _suspended
    _close()
    if settings := _suspended:
        _suspended = None
        start(settings, automatic=True)


def _close() -> None:
    global current
    if current:
        try:
            current.close()
        finally:
            current = None


@cache
def _install_handlers() -> None:
    atexit.register(_at_exit)
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)


def _closing_before_exit(exit_at_once: Callable[..., None]) -> Callable[..., None]:
    """multiprocessing's children leave by `os._exit`, which runs no exit handlers."""

    def close_and_exit(status: int) -> None:
        try:
            _close()
        finally:
            exit_at_once(status)

    return close_and_exit


def _closing_before_exec(execute: Callable[..., None]) -> Callable[..., None]:
    def close_and_execute(path: Any, *args: Any, **kwargs: Any) -> None:
        session = current
        # `os.execvp` tries each folder of PATH in turn.
        if not session or not (isinstance(path, int) or os.access(path, os.X_OK)):
            return execute(path, *args, **kwargs)
        session.write_note(Exec(), site=0)
        _close()
        try:
            return execute(path, *args, **kwargs)
        finally:  # it returns only by failing, and then the program goes on
            start(session.settings, session.automatic)

    return close_and_execute


@contained
def _at_exit() -> None:
    if current and (error := getattr(sys, "last_value", None)):
        current.note_exception(error)
    _close()


@contained
def _before_fork() -> None:
    _parent_addresses[:] = current.engine.polled_addresses() or [] if current else []


@contained
def _after_fork_in_child() -> None:
    global current
    if parent := current:
        current = None
        parent.abandon()
        if not _forked_by_subprocess():
            start(parent.settings, parent.automatic, list(_parent_addresses))


def _forked_by_subprocess() -> bool:
    """With a `preexec_fn`, it runs the fork handlers in a child that is about to exec from C."""
    frames = traceback.walk_stack(sys._getframe(1))
    return any(frame.f_globals.get("__name__") == "subprocess" for frame, _ in frames)
