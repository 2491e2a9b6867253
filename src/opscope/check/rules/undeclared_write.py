"""An input changed, though the schema does not mark it as written."""

from __future__ import annotations

from functools import partial

from opscope.capture.hooks.calls import WRITES, Call, Operand, Operator, Screen
from opscope.check.geometry import overlaps
from opscope.check.insides import inside_of
from opscope.check.journal import argument_name, at_call, at_line, describe
from opscope.check.rules import Rule, Stages, cause_of
from opscope.log.codes import Role

_KIND = "undeclared_write"


class UndeclaredWrite(Rule):
    def screen(self, operator: Operator) -> Screen:
        return Screen.INPUTS_UNCHANGED

    def stages(self, operator: Operator) -> Stages:
        if operator.custom:
            return self._begin_custom, self._end
        if operator.namespace == "aten" and Role.READ in operator.roles:
            return self._begin, self._end
        return None, None

    def _begin(self, call: Call) -> None:
        digest = self.contents.digest
        call.state[self] = [
            (number, digest(operand))
            for number, operand in enumerate(call.inputs)
            if operand.role == Role.READ and operand.storage
        ]

    def _begin_custom(self, call: Call) -> None:
        inside, digests = inside_of(call), call.state.setdefault(self, [])
        for number, operand in enumerate(call.inputs):
            if operand.role not in WRITES and operand.storage:
                before = self.contents.digest(operand)
                digests.append((number, before))
                if inside and not self.journal.is_precise(cause_of(_KIND, call, operand.position)):
                    call.state[self, number] = inside.arm(partial(self._differs, operand, before))

    def _differs(self, operand: Operand, digest: int) -> bool:
        return self.contents.digest(operand) != digest

    def _end(self, call: Call) -> None:
        if call.failed:
            return
        digest = self.contents.digest
        digests = call.state.get(self) or enumerate(call.screened or ())
        for number, before in (each for each in digests if isinstance(each[1], int)):
            was, now = call.inputs[number], call.after[number]
            reshaped = now.layout is not was.layout and (
                not now.storage or now.layout.key != was.layout.key
            )
            if (reshaped or digest(now) != before) and not self._is_explained(call, was):
                self._report(call, number, reshaped)

    def _is_explained(self, call: Call, operand: Operand) -> bool:
        for written in call.inputs:
            if written.impl == operand.impl and written.role != operand.role:
                return True  # it was given twice, as in `add(x, y, out=x)`
            if written.role in WRITES and written.storage and overlaps(written, operand):
                return True  # if that is wrong, it is for the overlap rule to say
        return self.tools.writers.may_write(call, operand)

    def _report(self, call: Call, number: int, reshaped: bool) -> None:
        was, now, inside = call.inputs[number], call.after[number], inside_of(call)
        name, wire = argument_name(call, was), call.state.get((self, number))
        line = at_line("written", wire and wire.line) or (inside.written(was) if inside else None)
        evidence = {"argument": name, "tensor": describe(was), "schema": str(call.operator.schema)}
        if reshaped and now.storage:
            evidence["afterwards"] = describe(now)
        self.journal.report(
            cause_of(_KIND, call, was.position),
            _KIND,
            call.operator.name,
            f"{call.operator.name} changed {'the shape of ' if reshaped else ''}its input"
            f" `{name}`, which its schema does not mark as written.",
            [line, at_call("called", call), self.tools.allocated(now) if now.storage else None],
            evidence,
            precise=line is not None,
        )
