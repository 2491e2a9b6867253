"""Hash chosen memory before and after every operator, and say what changed it."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opscope.capture import lifecycle
from opscope.capture.faults import contained
from opscope.capture.hooks.calls import WRITES, Call, Operand
from opscope.capture.hooks.delivery import Observer
from opscope.capture.hooks.stack import user_line
from opscope.capture.session import Session
from opscope.capture.tensors import tensors_in
from opscope.check.contents import is_capturing
from opscope.check.geometry import overlaps
from opscope.check.journal import argument_name, at_call, at_line
from opscope.check.tools import Globs, tools_of
from opscope.check.watched import Dumps, Watched, at_address, of_operand
from opscope.common.errors import OpscopeError
from opscope.log.notes.checks import Place
from opscope.log.settings import parse_window


def watch(
    target: torch.Tensor | int, length: int | None = None, *, name: str | None = None
) -> None:
    """Report every change to a tensor's elements, or to `length` bytes at an address.

    It lasts until `unwatch`, or until the memory is freed. It does nothing outside a recording.
    """
    if isinstance(target, torch.Tensor):
        if length is not None:
            raise OpscopeError("a tensor is watched whole: drop the length, or watch a slice of it")
    elif not isinstance(target, int) or not isinstance(length, int) or length < 1:
        raise OpscopeError("watch takes a tensor, or an address and a length in bytes above 0")
    if session := lifecycle.current:
        watcher_of(session).watch(target, length or 0, None if name is None else str(name))


def unwatch(target: torch.Tensor | int | str) -> None:
    """Stop watching a tensor, an address, or whatever is watched under a name."""
    if lifecycle.current in _watchers:
        _watchers[lifecycle.current].unwatch(target)


@dataclass(eq=False)
class _Window:
    text: str
    first: Globs
    output: int | None
    last: Globs
    watched: list[Watched] | None = None  # None while it is closed
    has_opened: bool = False


def _window(text: str) -> _Window:
    first, output, last = parse_window(text)
    return _Window(text, Globs([first]), output, Globs([last]))


class Watcher(Observer):
    def __init__(self, session: Session) -> None:
        self._tools = tools_of(session)
        self._watched: list[Watched] = []
        self._windows = list(map(_window, session.settings.watch))
        self._lock = threading.RLock()
        self._running: dict[Call, None] = {}
        self._previous: tuple[str, Place | None] = "the start of the watch", None
        self._dumps = Dumps(self._tools)
        session.on_stop.insert(0, self._finish)
        session.cleanup.callback(self._tools.source.observe, self, False)
        self._observe_if_needed()

    def _observe_if_needed(self) -> None:
        self._tools.source.observe(self, bool(self._watched or self._windows))

    def watch(self, target: torch.Tensor | int, length: int, name: str | None) -> None:
        with self._lock, self._tools.contents.quietly():
            here = at_line("watched", user_line())
            if isinstance(target, int):
                self._add(at_address(self._tools, target, length, name or f"{target:#x}", here))
            else:
                operands = self._operands(target)
                if not operands and target.numel():
                    raise OpscopeError(
                        "this tensor has no plain memory to watch: watch the dense tensors in it,"
                        " such as `values()`"
                    )
                for operand in operands:
                    label = name or f"{operand.address:#x}"
                    self._add(of_operand(self._tools, operand, label, here))
            self._observe_if_needed()

    def unwatch(self, target: torch.Tensor | int | str) -> None:
        with self._lock, self._tools.contents.quietly():
            self._sweep(None, "the end of the watch")
            tensors = self._operands(target) if isinstance(target, torch.Tensor) else []
            views = {(operand.address, operand.layout.key) for operand in tensors}
            for watched in list(self._watched):
                address, layout = watched.span
                named = not isinstance(target, torch.Tensor) and target in (watched.name, address)
                if named or (address, layout.key) in views:
                    self._drop(watched)
            self._observe_if_needed()

    def _operands(self, tensor: torch.Tensor) -> list[Operand]:
        return [o for o in map(self._tools.source.describe, tensors_in(tensor)) if o.storage]

    def _add(self, watched: Watched) -> Watched:
        for other in self._watched:
            if other.key == watched.key and not other.memory.freed:
                return other
        if operand := watched.read(self._tools):
            watched.digest = self._tools.contents.digest(operand)
            self._dumps.save(watched.name, operand)
        self._watched.append(watched)
        self._arm(watched)
        return watched

    def _drop(self, watched: Watched) -> None:
        if watched.wire:
            watched.wire.disarm()
        if watched in self._watched:
            self._watched.remove(watched)

    def _arm(self, watched: Watched) -> None:
        def has_changed() -> bool | None:
            operand = watched.read(self._tools)
            return self._tools.contents.digest(operand) != watched.digest if operand else None

        if watched.wire:
            watched.wire.disarm()
        watched.wire = self._tools.tripwires.arm(has_changed)

    @contained
    def begin(self, call: Call) -> None:
        if not is_capturing():
            with self._lock:
                self._sweep(None, call.operator.name, at_call("before", call))
                self._running[call] = None

    @contained
    def end(self, call: Call) -> None:
        with self._lock:
            if call not in self._running:
                return
            del self._running[call]
            self._sweep(call)
            self._previous = call.operator.name, at_call("after", call)
            for window in self._windows:
                self._move(window, call)

    def _finish(self) -> None:
        with self._lock:
            self._sweep(None, "the end of the recording")
        for window in self._windows:
            if not window.has_opened:
                self._tools.journal.caveat(
                    f"The watch window {window.text} never opened: no operator matched its first"
                    " name."
                )

    def _move(self, window: _Window, call: Call) -> None:
        if window.watched is not None:
            if window.last.match(call.operator):
                closing, window.watched = window.watched, None
                for watched in closing:
                    if not any(watched in (other.watched or ()) for other in self._windows):
                        self._drop(watched)
        elif window.first.match(call.operator) and not call.failed:
            window.has_opened = True
            outputs, wanted = list(enumerate(call.outputs)), window.output
            if wanted is not None and wanted < len(outputs):
                outputs = [outputs[wanted]]
            name, place = call.operator.name, at_call("watched", call)
            window.watched = [
                self._add(of_operand(self._tools, output, f"{name}:{number}", place))
                for number, output in outputs
                if output.storage
            ]

    def _sweep(self, call: Call | None, upcoming: str = "", place: Place | None = None) -> None:
        """`call` has just ended. Without one, this is the gap before `upcoming`."""
        for watched in list(self._watched):
            operand = watched.read(self._tools)
            if watched.memory.freed:
                self._drop(watched)
            elif operand and (digest := self._tools.contents.digest(operand)) != watched.digest:
                if any(_argument(other.inputs, watched, written=True) for other in self._running):
                    continue  # another thread is writing it, and will answer for that
                watched.digest = digest
                dump = self._dumps.save(watched.name, operand)
                self._report(watched, call, upcoming, place, dump)
                self._arm(watched)

    def _report(
        self,
        watched: Watched,
        call: Call | None,
        upcoming: str,
        place: Place | None,
        dump: str | None,
    ) -> None:
        layout, line = watched.span.layout, watched.wire.line if watched.wire else None
        evidence: dict[str, Any] = {
            "name": watched.name,
            "shape": list(layout.shape),
            "dtype": layout.dtype,
        }
        if call:
            op = call.operator.name
            declared = _argument(call.after, watched, written=True)
            given = declared or _argument(call.after, watched, written=False)
            evidence["declared"] = declared is not None
            if given:
                evidence["argument"] = argument_name(call, given)
            how = "which declared the write" if declared else "which did not declare the write"
            text = f"`{watched.name}` was changed by {op}, {how}."
            cause: tuple[Any, ...] = (op, call.site)
            places = [at_line("written", line), at_call("called" if line else "written", call)]
        else:
            op, (previous, after) = None, self._previous
            evidence |= {"after": previous, "before": upcoming}
            text = f"`{watched.name}` changed between {previous} and {upcoming}, in no operator."
            cause = (repr(after), repr(place))
            places = [at_line("written", line), after, place]
        if dump:
            evidence["dump"] = dump
        self._tools.journal.report(
            ("watch", watched.name, *cause),
            "watch_changed.declared" if evidence.get("declared") else "watch_changed",
            op,
            text,
            [*places, *watched.places],
            evidence,
            severity="warning",
            precise=bool(line or (call and not call.operator.custom)),
        )


def _argument(operands: Sequence[Operand], watched: Watched, written: bool) -> Operand | None:
    chosen = (o for o in operands if o.storage and (o.role in WRITES) == written)
    return next((operand for operand in chosen if overlaps(operand, watched.span)), None)


_watchers: dict[Session | None, Watcher] = {}


def watcher_of(session: Session) -> Watcher:
    if session not in _watchers:
        _watchers[session] = Watcher(session)
        session.cleanup.callback(_watchers.pop, session)
    return _watchers[session]
