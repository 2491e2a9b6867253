"""A write beyond a block, or by a custom operator beyond the view that it was given."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch

from opscope.capture.hooks.calls import Call, Operand, Operator
from opscope.capture.hooks.stack import Line
from opscope.check.contents import view_of
from opscope.check.geometry import byte_span
from opscope.check.insides import Inside, inside_of
from opscope.check.journal import argument_name, at_call, at_line, at_site, describe
from opscope.check.rules import Rule, Stages, cause_of
from opscope.check.tools import Tools
from opscope.check.tripwires import Wire
from opscope.log.codes import Role

_KIND = "out_of_bounds"
_MARGIN = 1 << 18  # bytes of a storage that are compared on each side of the views in it
_MOST_BETWEEN = 1 << 26  # a larger extent has only its margins compared
_MOST_FOLLOWED = 16  # blocks that are tested after each line


class _Damage(NamedTuple):
    base: int
    size: int
    site: int  # that allocated the block
    first: int  # the changed bytes, from the block's start
    end: int


class _Surroundings:
    """A copy of part of a storage, with a mask of the bytes that no given view covers."""

    def __init__(self, storage: torch.UntypedStorage, start: int, end: int) -> None:
        self.start, self._end, self._storage = start, end, storage
        self._bytes = view_of(storage, torch.uint8, start, (end - start,), (1,))
        self._before = self._bytes.clone()
        self._outside = torch.ones_like(self._before, dtype=torch.bool)

    def exclude(self, operand: Operand) -> None:
        layout, size = operand.layout, operand.layout.itemsize
        dims = [(n, stride * size) for n, stride in zip(layout.shape, layout.strides, strict=True)]
        shape, strides = zip(*[dim for dim in dims if dim[1]], (size, 1), strict=True)
        offset = operand.address - operand.base - self.start
        self._outside.as_strided(shape, strides, offset).fill_(False)

    def changed(self) -> tuple[int, int] | None:
        """The first changed byte and the one after the last, from the storage's start."""
        if self._storage.nbytes() < self._end:
            return None
        changed = (self._bytes != self._before).logical_and_(self._outside)
        if not changed.any():
            return None
        first, last = changed.nonzero()[[0, -1], 0].tolist()
        return self.start + first, self.start + last + 1


class _Guarded:
    """What is watched while one custom operator runs."""

    def __init__(self) -> None:
        self.damage: list[_Damage] = []
        self.zone_wire: Wire | None = None
        self.around: list[tuple[list[Operand], _Surroundings, Wire | None]] = []


class OutOfBounds(Rule):
    follows_data = True  # or damage would be blamed on the next operator that was chosen

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._native = self.tools.source.native
        # The sites whose blocks were overrun outside any operator. Their outputs must be seen.
        self._suspects: dict[int, object] = {}
        self._wires: dict[int, Wire] = {}  # by the address of such a block
        if not self._native:
            self.journal.caveat(
                "The Python engine has no red zones: writes past a block go unseen."
            )

    def activate(self, on: bool) -> None:
        if self._native:
            self._native.red_zones(on)

    def stages(self, operator: Operator) -> Stages:
        if operator.custom:
            return self._begin_custom, self._end_custom
        return (self._begin, self._end) if self._native else (None, None)

    def finish(self) -> None:
        if self._native:
            blocks = self.tools.session.engine.live_blocks() or ()
            for damage in self._take(*(block[1] for block in blocks)):
                self._report_stray(damage, None)
        self._suspects.clear()

    def _take(self, *bases: int) -> list[_Damage]:
        """The native engine has already inspected the blocks of the call, and those freed."""
        return [_Damage(*row) for row in self._native.take_damage(*bases)] if self._native else []

    def _begin(self, call: Call) -> None:
        for row in self._native.take_damage():
            if guarded := self._enclosing(call):
                guarded.damage.append(_Damage(*row))
            else:
                self._report_stray(_Damage(*row), call)

    def _end(self, call: Call) -> None:
        for row in self._native.take_damage():
            if guarded := self._enclosing(call):
                guarded.damage.append(_Damage(*row))
            else:
                self._report_zone(call, _Damage(*row), None)
        if call.site in self._suspects:
            for output in call.outputs:
                if output.role != Role.VIEW and output.base:
                    self._follow(output.base)

    def _enclosing(self, call: Call) -> _Guarded | None:
        return call.outer.state.get(self) if call.outer else None

    def _follow(self, base: int) -> None:
        """A write outside any operator has no line, until the next block from there is followed."""

        def test() -> bool:
            found = self._take(base)
            for damage in found:
                self._report_stray(damage, None, self.tools.tripwires.thread.running)
            return bool(found)

        if len(self._wires) > _MOST_FOLLOWED:
            self._wires.pop(next(iter(self._wires))).disarm()
        if base in self._wires:
            self._wires.pop(base).disarm()
        self._wires[base] = self.tools.tripwires.arm(test)

    def _begin_custom(self, call: Call) -> None:
        if self._native:
            self._begin(call)
        guarded, inside = _Guarded(), inside_of(call)
        call.state[self] = guarded
        if not inside or not self.tools.chosen(call):
            return
        if self._native and not self.journal.is_precise(cause_of(_KIND, call, "zone")):
            bases = [operand.base for operand in call.inputs]

            def is_damaged() -> bool:
                guarded.damage += self._take(*bases, *inside.bases[:64], *inside.bases[-16:])
                return bool(guarded.damage)

            guarded.zone_wire = inside.arm(is_damaged)
        by_storage: dict[int, list[Operand]] = {}
        for operand in call.inputs:
            if operand.storage:
                by_storage.setdefault(operand.storage, []).append(operand)
        for operands in by_storage.values():
            if not any(operand.whole for operand in operands):
                self._surround(call, guarded, inside, operands)

    def _surround(
        self, call: Call, guarded: _Guarded, inside: Inside, views: list[Operand]
    ) -> None:
        start = min(view.address - view.base for view in views)
        end = max(view.address - view.base + view.layout.extent for view in views)
        low, high = max(start - _MARGIN, 0), min(end + _MARGIN, views[0].nbytes)
        with self.contents.quietly():
            storage = self.contents.storage(views[0])
            if end - start <= _MOST_BETWEEN:
                parts = [_Surroundings(storage, low, high)]
                for view in views:
                    parts[0].exclude(view)
            else:
                parts = [_Surroundings(storage, low, start), _Surroundings(storage, end, high)]
        wanted = not self.journal.is_precise(cause_of(_KIND, call, "view"))
        for part in parts:
            wire = inside.arm(partial(self._has_changed, part)) if wanted else None
            guarded.around.append((views, part, wire))

    def _changed(self, part: _Surroundings) -> tuple[int, int] | None:
        with self.contents.quietly():
            return part.changed()

    def _has_changed(self, part: _Surroundings) -> bool:
        return self._changed(part) is not None

    def _end_custom(self, call: Call) -> None:
        guarded, inside = call.state[self], inside_of(call)
        for damage in guarded.damage + self._take(*(inside.bases if inside else ())):
            self._report_zone(call, damage, guarded.zone_wire)
        for views, part, wire in guarded.around:
            changed = self._changed(part)
            if changed and not self.tools.writers.may_write(call, views[0]):
                self._report_view(call, views, changed, wire)

    def _report_zone(self, call: Call, damage: _Damage, wire: Wire | None) -> None:
        if not self.tools.chosen(call):
            return
        operands = (*call.after, *call.outputs)
        operand = next((o for o in operands if o.base == damage.base), None)
        evidence = _evidence(damage)
        if operand:
            whose = f"the block that holds `{argument_name(call, operand)}`"
            evidence |= {"argument": argument_name(call, operand), "tensor": describe(operand)}
        else:
            whose = "a block of its own"
        line = at_line("written", wire.line if wire else None)
        allocated = self.tools.allocated(operand) if operand else None
        self.journal.report(
            cause_of(_KIND, call, "zone"),
            f"{_KIND}.block",
            call.operator.name,
            f"{call.operator.name} wrote {_how_far(damage)} of {whose}.",
            [line, at_call("called", call), allocated or at_site("allocated", damage.site)],
            evidence,
            precise=line is not None,
        )

    def _report_stray(self, damage: _Damage, call: Call | None, line: Line | None = None) -> None:
        key = _KIND, "stray", damage.site
        self.journal.report(
            key,
            f"{_KIND}.block",
            None,
            f"Code outside any operator wrote {_how_far(damage)} of a block.",
            [
                at_line("written", line),
                at_site("allocated", damage.site),
                at_call("noticed", call) if call else None,
            ],
            _evidence(damage),
            precise=line is not None,
        )
        if self.journal.is_precise(key):
            self._suspects.pop(damage.site, None)
            while self._wires:
                self._wires.popitem()[1].disarm()
        elif damage.site:
            self._suspects[damage.site] = self.tools.source.attend()

    def _report_view(
        self, call: Call, views: list[Operand], changed: tuple[int, int], wire: Wire | None
    ) -> None:
        first, end = changed
        address = views[0].base + first
        view = min(
            views, key=lambda o: max(o.address - address, address - o.address - o.layout.extent)
        )
        name, inside = argument_name(call, view), inside_of(call)
        line = at_line("written", wire.line if wire else None)
        if inside and not line:
            line = inside.written(byte_span(address, 1, view.layout.device))
        offset = view.address - view.base
        self.journal.report(
            cause_of(_KIND, call, "view"),
            f"{_KIND}.view",
            call.operator.name,
            f"{call.operator.name} wrote outside the view `{name}` that it was given, into"
            " neighbouring elements of the same storage.",
            [line, at_call("called", call), self.tools.allocated(view)],
            {
                "argument": name,
                "tensor": describe(view),
                "view_bytes": f"{offset} to {offset + view.layout.extent} of {view.nbytes}",
                "changed_bytes": f"{first} to {end}",
            },
            precise=line is not None,
        )


def _how_far(damage: _Damage) -> str:
    if damage.first < 0:
        return f"at least {-damage.first} bytes before the start"
    return f"at least {damage.end - damage.size} bytes past the end"


def _evidence(damage: _Damage) -> dict[str, Any]:
    return {"block_bytes": damage.size, "changed_bytes": f"{damage.first} to {damage.end}"}
