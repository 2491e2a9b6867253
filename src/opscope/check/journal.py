"""Write evidence to the log: one note a cause, however often it recurs."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from opscope.capture.hooks.calls import Call, Operand
from opscope.capture.hooks.stack import Line
from opscope.capture.session import Session
from opscope.check import CheckError
from opscope.log.notes import Note
from opscope.log.notes.checks import Counts, Fault, Place, Withdrawn

_MOST_CAUSES = 1000
_numbers = itertools.count(1)


def at_site(role: str, site: int | None, inside: bool = False) -> Place | None:
    """In backward a site stands for its forward line, unless `inside` asks for the running one."""
    return Place(role, site, inside) if site else None


def at_line(role: str, line: Line | None) -> Place | None:
    return Place(role, file=line[0], line=line[1]) if line else None


def at_call(role: str, call: Call) -> Place | None:
    return at_site(role, call.site, inside=call.outer is not None)


def at_caller(call: Call) -> Place | None:
    """Where the custom operator that made this call was itself called."""
    return at_call("called", call.outer) if call.outer else None


def describe(operand: Operand) -> dict[str, Any]:
    layout = operand.layout
    return {
        "shape": list(layout.shape),
        "strides": list(layout.strides),
        "offset": (operand.address - operand.base) // layout.itemsize,
        "dtype": layout.dtype,
    }


def argument_name(call: Call, operand: Operand) -> str:
    """As in `self`, or `tensors[2]` for one of a list."""
    for group in (call.inputs, call.after):
        if any(operand is other for other in group):
            name = call.operator.arguments[operand.position]
            break
    else:
        group, name = call.outputs, call.operator.return_name(operand.position)
    siblings = [other is operand for other in group if other.position == operand.position]
    return f"{name}[{siblings.index(True)}]" if len(siblings) > 1 else name


@dataclass
class _Cause:
    number: int
    precise: bool
    count: int = 1


class Journal:
    def __init__(self, session: Session, on_vague_cause: Callable[[], None]) -> None:
        self._session, self._on_vague_cause = session, on_vague_cause
        self._causes: dict[Hashable, _Cause] = {}
        self._caveats: set[str] = set()
        self.errors: dict[int, CheckError] = {}  # strict mode's, by thread, until they are raised
        session.on_stop.append(self._write_counts)

    def write(self, note: Note) -> None:
        self._session.write_note(note, site=0)

    def caveat(self, text: str) -> None:
        """Say in the report, once, what was not looked at."""
        if text not in self._caveats:
            self._caveats.add(text)
            self._session.caveat(text)

    def is_precise(self, key: Hashable) -> bool:
        """Whether this cause has been reported with the line at fault."""
        return key in self._causes and self._causes[key].precise

    def report(
        self,
        key: Hashable,
        problem: str,
        op: str | None,
        message: str,
        places: list[Place | None],
        evidence: dict[str, Any],
        severity: str = "error",
        precise: bool = True,
        batch: str = "",
    ) -> None:
        """`problem` is a kind of finding, then a dot and its variety. `places` come best first.

        A report that is not `precise` gives way to a later one for the same `key` that is.
        """
        kind = problem.partition(".")[0]
        if self._session.settings.strict and severity == "error":
            error = CheckError(f"{kind}: {message}")
            error.kind = kind
            self.errors.setdefault(threading.get_ident(), error)
        if cause := self._causes.get(key):
            cause.count += 1
            if cause.precise or not precise:
                return
            cause.precise = True
        elif len(self._causes) < _MOST_CAUSES:
            cause = self._causes[key] = _Cause(next(_numbers), precise)
            if not precise:
                self._on_vague_cause()
        else:
            return
        known, step = list(filter(None, places)), self._session.step
        self.write(
            Fault(cause.number, problem, severity, op, message, known, evidence, step, batch)
        )

    def withdraw(self, key: Hashable) -> None:
        """Reports are written at once, as the program may be killed, and so may be taken back."""
        if cause := self._causes.pop(key, None):
            self.write(Withdrawn(cause.number))

    def _write_counts(self) -> None:
        counts = [(cause.number, cause.count) for cause in self._causes.values() if cause.count > 1]
        if counts:
            self.write(Counts(counts))
