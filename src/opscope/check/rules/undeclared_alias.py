"""An output that the schema promises as fresh is not new memory of this operator."""

from __future__ import annotations

from bisect import bisect_left
from itertools import accumulate

import torch

from opscope.capture.hooks.calls import Call, Operand, Operator, Screen
from opscope.check.insides import inside_of
from opscope.check.journal import argument_name, at_call, describe
from opscope.check.memory import Region
from opscope.check.rules import Rule, Stages, cause_of
from opscope.check.tools import Tools
from opscope.log.codes import Origin, Role

_TIMED = (Origin.ALLOCATED, Origin.EARLIER, Origin.INHERITED)  # a polled block may be stale


def promises_fresh_outputs(operator: Operator) -> bool:
    """torch's composite operators promise nothing: autograd looks at what they call instead."""
    if all(operator.aliased_returns):
        return False
    if operator.custom:
        return True
    return (
        operator.namespace == "aten"
        and not operator.views
        and not torch._C._dispatch_has_kernel_for_dispatch_key(
            operator.name, "CompositeImplicitAutograd"
        )
    )


def fresh_outputs(call: Call) -> list[Operand]:
    aliased = call.operator.aliased_returns
    return [output for output in call.outputs if output.storage and not aliased[output.position]]


class UndeclaredAlias(Rule):
    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        # Memory that no allocator reports has no age, so earlier results in it are remembered.
        self._returned: dict[int, tuple[Region, int]] = {}  # with the time, by address
        self._purge_at = 0

    def screen(self, operator: Operator) -> Screen:
        return Screen.FRESH_OUTPUTS if promises_fresh_outputs(operator) else Screen.NOTHING

    def stages(self, operator: Operator) -> Stages:
        if not promises_fresh_outputs(operator):
            return None, None
        return (self._begin_custom, self._end_custom) if operator.custom else (None, self._end)

    def _end(self, call: Call) -> None:
        for output in call.outputs:
            if output.role == Role.VIEW and not call.operator.aliased_returns[output.position]:
                given = next(other for other in call.after if other.storage == output.storage)
                self._report(call, output, given)

    def _begin_custom(self, call: Call) -> None:
        call.state[self] = self.tools.session.engine.now() or 0

    def _end_custom(self, call: Call) -> None:
        # By address, as `from_numpy` and `from_blob` make new storages over old memory.
        inputs = sorted((o for o in call.after if o.storage), key=lambda operand: operand.base)
        bases = [operand.base for operand in inputs]
        furthest = list(accumulate(inputs, _further))
        outputs = fresh_outputs(call)
        for output in outputs:
            below = bisect_left(bases, output.address + output.layout.extent)
            given = furthest[below - 1] if below else None
            if given and _storage_end(given) > output.address:
                self._report(call, output, given)
            elif self._is_older(output, call.state[self]):
                self._report(call, output, None)
        for output in outputs:
            if output.exposed or not output.layout.on_cpu:
                self._remember(output, self.tools.session.engine.now() or 0)

    def _is_older(self, output: Operand, began: int) -> bool:
        region, time = self._returned.get(output.base, (None, 0))
        if region and time < began and region.is_at(output.base):
            return True
        block = self.tools.block(output)
        if not block or (block.origin not in _TIMED and (output.exposed or block.device)):
            return False
        return block.time < began

    def _remember(self, output: Operand, time: int) -> None:
        if len(self._returned) > self._purge_at:
            self._returned = {at: v for at, v in list(self._returned.items()) if not v[0].freed}
            self._purge_at = 2 * len(self._returned)
        self._returned[output.base] = Region.of(output, self.contents), time

    def _report(self, call: Call, output: Operand, given: Operand | None) -> None:
        name, inside = argument_name(call, output), inside_of(call)
        evidence = {"output": {"name": name, **describe(output)}}
        if given:
            whose = f"the memory of its input `{argument_name(call, given)}`"
            evidence["input"] = {"name": argument_name(call, given), **describe(given)}
        else:
            whose = "memory that existed before the call"
        lines = [inside.viewed(output), inside.returned()] if inside else []
        self.journal.report(
            cause_of("undeclared_alias", call, output.position),
            "undeclared_alias.input" if given else "undeclared_alias.older",
            call.operator.name,
            f"{call.operator.name} returned {whose}, though its schema promises a new tensor.",
            [
                *lines,
                at_call("called", call),
                inside.written(output) if inside else None,
                self.tools.allocated(output),
            ],
            {**evidence, "schema": str(call.operator.schema)},
            precise=any(lines),
        )


def _further(a: Operand, b: Operand) -> Operand:
    return max(a, b, key=_storage_end)


def _storage_end(operand: Operand) -> int:
    return operand.base + operand.nbytes
