"""What happened inside a custom operator, so that a finding can name the line in its body."""

from __future__ import annotations

from typing import Any

from opscope.capture.hooks.calls import WRITES, Call, Operand, Operator
from opscope.check.geometry import Span, View, overlaps
from opscope.check.journal import at_line, at_site
from opscope.check.tripwires import Test, Tripwires, Wire
from opscope.log.codes import Role
from opscope.log.notes.checks import Place

_MOST_KEPT = 4096


class Inside:
    def __init__(self, tripwires: Tripwires, runs_python: bool) -> None:
        self._tripwires, self._runs_python = tripwires, runs_python
        self._wires: list[Wire] = []
        self._views: dict[tuple[Any, ...], int] = {}
        self._writes: list[tuple[Span, int]] = []
        self.bases: list[int] = []  # of the blocks that its calls allocated
        self._lines_before = tripwires.thread.lines
        self._follower = self.arm(lambda: False)

    def arm(self, test: Test) -> Wire:
        """A wire that lasts until the operator ends."""
        wire = self._tripwires.arm(test) if self._runs_python else Wire({})
        self._wires.append(wire)
        return wire

    @property
    def followed(self) -> bool:
        """Whether every line of the user's that it ran was seen."""
        return self._follower.armed

    @property
    def ran_lines(self) -> bool:
        return self._tripwires.thread.lines > self._lines_before

    def add(self, call: Call) -> None:
        for operand in call.outputs:
            if operand.role != Role.VIEW:
                if len(self.bases) < _MOST_KEPT:
                    self.bases.append(operand.base)
            elif operand.storage and call.operator.views and len(self._views) < _MOST_KEPT:
                self._views.setdefault((operand.address, operand.layout.key), call.site)
        for operand in call.after if len(self._writes) < _MOST_KEPT else ():
            if operand.role in WRITES and operand.storage:
                self._writes.append((Span(operand.address, operand.layout), call.site))

    def viewed(self, operand: Operand) -> Place | None:
        site = self._views.get((operand.address, operand.layout.key))
        return at_site("view made", site, inside=True)

    def written(self, view: View) -> Place | None:
        site = next((site for span, site in self._writes if overlaps(span, view)), None)
        return at_site("written", site, inside=True)

    def returned(self) -> Place | None:
        known = self.followed and self.ran_lines
        return at_line("returned", self._tripwires.thread.returned) if known else None

    def close(self) -> None:
        for wire in self._wires:
            wire.disarm()
        self._wires.clear()


class Insides:
    def __init__(self, tripwires: Tripwires) -> None:
        self._tripwires = tripwires
        self._compiled: set[Operator] = set()  # they run no line of the user's

    def begin(self, call: Call) -> None:
        call.state[Inside] = Inside(self._tripwires, call.operator not in self._compiled)

    def end(self, call: Call) -> None:
        inside = call.state[Inside]
        if inside.followed and not inside.ran_lines and not call.failed:
            self._compiled.add(call.operator)
        inside.close()


def inside_of(call: Call | None) -> Inside | None:
    return call.state.get(Inside) if call else None
