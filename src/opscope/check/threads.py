"""Tell an operator's own writes from those made beside it, by other threads or a collective."""

from __future__ import annotations

from opscope.capture.hooks.calls import WRITES, Call, Operand
from opscope.check.contents import Contents
from opscope.check.memory import StorageMap

_COLLECTIVES = ("c10d", "_c10d_functional", "symm_mem")


class Threads:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._open: dict[Call, set[int] | None] = {}  # the storages that others wrote meanwhile
        self._communicated: StorageMap[bool] = StorageMap(contents)

    def begin(self, call: Call) -> None:
        if call.operator.namespace in _COLLECTIVES:  # it may write long after it has returned
            for operand in call.inputs:
                if operand.storage:
                    self._communicated.put(operand, True)
        if call.outer:
            return
        others = list(self._open) if self._open else ()
        self._open[call] = None
        for other in others:
            self._add_writes(other, call)
            self._add_writes(call, other)

    def end(self, call: Call) -> None:
        self._open.pop(call, None)

    def _add_writes(self, writer: Call, bystander: Call) -> None:
        written = {operand.storage for operand in writer.inputs if operand.role in WRITES}
        if written and bystander in self._open:
            self._open[bystander] = written | (self._open.get(bystander) or set())

    def others_may_write(self, call: Call, operand: Operand) -> bool:
        custom = call.operator.custom
        while call.outer:
            call = call.outer
        if operand.storage in (self._open.get(call) or ()):
            return True
        if operand.storage in self._communicated.values:
            return True
        if not operand.exposed:
            return False
        # torch's own operators are far less likely to blame than whoever else holds the memory.
        return not custom or (operand.layout.on_cpu and self._contents.storage(operand).is_shared())
