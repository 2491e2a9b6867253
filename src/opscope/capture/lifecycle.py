"""Start and stop this process's recording, through forks and every way of exiting."""

from __future__ import annotations

import atexit
import json
import os
import sys
from functools import cache
from importlib import import_module
from typing import NoReturn

from opscope.capture.faults import contained, say_once
from opscope.capture.session import Session
from opscope.log.settings import VARIABLE, Settings

# Each has `attach(session)`. Devices come first, so that their blocks are known to the rest.
_COMPANIONS = (
    "opscope.capture.devices",
    "opscope.capture.modules",
    "opscope.capture.optimizers",
    "opscope.capture.ranks",
    "opscope.capture.saves",
    "opscope.capture.holders",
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
    checked = settings.check or settings.watch
    for name in (*_COMPANIONS, *([_CHECKER] if checked else [])):
        _attach(name, session)


def start_from_environment() -> None:
    start(Settings(**json.loads(os.environ[VARIABLE])), automatic=True)


@contained
def _attach(companion: str, session: Session) -> None:
    import_module(companion).attach(session)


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
    exit_at_once = os._exit

    # multiprocessing's children leave this way, which runs no exit handlers.
    def _exit(status: int) -> NoReturn:
        try:
            _close()
        finally:
            exit_at_once(status)

    os._exit = _exit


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
        start(parent.settings, parent.automatic, list(_parent_addresses))
