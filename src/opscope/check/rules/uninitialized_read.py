"""An operator computes with elements of `torch.empty` or its kin that nothing has written.

Such memory is filled with a poison, and reads look for it. So every way of writing counts, be it
NumPy or a raw kernel. Moving unwritten elements is no fault, and the copy is followed in turn.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from opscope.capture.hooks.calls import WRITES, Call, Operand, Operator, Screen
from opscope.capture.hooks.stack import Line, called_method, calling_frame, user_line
from opscope.check.insides import inside_of
from opscope.check.journal import argument_name, at_call, at_caller, at_line, at_site, describe
from opscope.check.memory import Region, StorageMap
from opscope.check.rules import EXPORT, Rule, Stages, moves_elements, names
from opscope.check.syntax import filling_loop
from opscope.check.tools import Tools
from opscope.check.tripwires import Wire
from opscope.log.codes import Role

_MOST_BYTES = 1 << 30  # a larger CPU block may be meant to stay untouched, and so unmapped

_CONVERSIONS = names("to _to_copy copy_ type_as copy")
# These read only a part that their other arguments choose, and mix it into their results.
_SELECTIVE = names("""
    embedding_bag embedding_bag_forward_only embedding_renorm scatter_reduce index_reduce
    linalg_solve_triangular triangular_solve linalg_cholesky linalg_cholesky_ex cholesky
    cholesky_solve cholesky_inverse linalg_eigh linalg_eigvalsh trace rrelu_with_noise
""")
_DECIDING = names("index indices mask condition accumulate")  # what a move itself must read
_IGNORE_SELF_AT_BETA_0 = names("addmm addmv addr addbmm baddbmm addmm_activation")


@dataclass
class _Unwritten:
    op: str
    site: int
    line: Line | None
    last_write: Line | None = None
    repeats: int = 0  # of that write
    wire: Wire | None = None  # finds a custom operator's raw write


class UninitializedRead(Rule):
    follows_data = True

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._storages: StorageMap[_Unwritten] = StorageMap()
        self._unwritten = self._storages.values

    def screen(self, operator: Operator) -> Screen:
        return Screen.DELIVER if operator.output_role == Role.EMPTY else Screen.NOTHING

    def stages(self, operator: Operator) -> Stages:
        name = operator.short_name.strip("_")
        if operator.namespace != "aten":  # what a custom kernel reads of its inputs is unknown
            return None, self._note_writes if operator.writes else None
        if operator.output_role == Role.EMPTY:
            return None, self._poison
        if name == EXPORT:
            return self._begin_export, self._move
        if moves_elements(operator):
            decides = not _DECIDING.isdisjoint(operator.arguments)
            return self._begin_move if decides else None, self._move
        checks = name not in _SELECTIVE and not name.endswith("_backward")
        return self._read if checks else None, self._note_writes if operator.writes else None

    def _poison(self, call: Call) -> None:
        resized = call.operator.short_name.strip("_").startswith("resize")
        for output in call.outputs:
            start = call.inputs[0].nbytes if resized else 0
            fresh = output.storage and (resized or output.role == Role.EMPTY)
            if not fresh or output.nbytes <= start or not _may_poison(output):
                continue
            self.contents.poison(output, start)
            unwritten = _Unwritten(call.operator.name, call.site, user_line())
            self._follow(output, unwritten)
            if inside := inside_of(call.outer):
                region, count = Region.of(output, self.contents), self.contents.unwritten(output)
                unwritten.wire = inside.arm(partial(self._was_written, region, count))

    def _follow(self, operand: Operand, unwritten: _Unwritten) -> None:
        storage = self.contents.storage(operand)
        self._storages.put(operand.storage, storage, unwritten, self.tools.source)

    def _was_written(self, region: Region, count: int) -> bool | None:
        operand = self.tools.revisit(region)
        return self.contents.unwritten(operand) != count if operand else None

    def _note_writes(self, call: Call) -> None:
        for operand in call.after if self._unwritten else ():
            if operand.role in WRITES and (unwritten := self._unwritten.get(operand.storage)):
                overwritten = operand.role == Role.WRITE and operand.whole
                if overwritten and call.operator.namespace == "aten":
                    self._storages.discard(operand.storage)
                else:
                    line = user_line()
                    unwritten.repeats = unwritten.repeats + 1 if line == unwritten.last_write else 1
                    unwritten.last_write = line

    def _begin_move(self, call: Call) -> None:
        if self._unwritten:
            arguments = call.operator.arguments
            adds = "accumulate" in arguments and self._argument(call, "accumulate")
            self._check(
                call, [o for o in call.inputs if adds or arguments[o.position] in _DECIDING]
            )

    def _begin_export(self, call: Call) -> None:
        """`tolist()` reads every element. `numpy()` runs this operator too, and reads none."""
        if call.inputs[0].storage in self._unwritten and called_method() == "tolist":
            self._check(call, call.inputs)

    def _move(self, call: Call) -> None:
        if not self._unwritten or call.failed:
            return
        sources = [
            (operand, unwritten)
            for operand in call.after
            if (unwritten := self._unwritten.get(operand.storage))
            and operand.role not in (*WRITES, Role.VIEW)
        ]
        if call.operator.writes:
            self._note_writes(call)
            sources = [source for source in sources if self.contents.unwritten(source[0])]
        if not sources:
            return
        targets = [o for o in call.after if o.role in WRITES and o.storage]
        targets += [o for o in call.outputs if o.role == Role.OUTPUT and o.storage]
        source, unwritten = sources[0]
        may_convert = call.operator.short_name in _CONVERSIONS
        for target in targets:
            converted = may_convert and target.layout.dtype != source.layout.dtype
            if converted and self.contents.unwritten(source):
                self.contents.poison_like(target, source)
            if target.storage not in self._unwritten and self.contents.unwritten(target):
                self._follow(target, replace(unwritten))

    def _read(self, call: Call) -> None:
        if self._unwritten:
            self._check(call, call.inputs)

    def _check(self, call: Call, operands: Sequence[Operand]) -> None:
        for operand in operands:
            if (unwritten := self._unwritten.get(operand.storage)) and self._is_read(call, operand):
                count = self.contents.unwritten(operand)
                if count and self.tools.chosen(call):
                    self._report(call, operand, unwritten, count)
                if count or operand.whole:  # what follows from one bad read is not news
                    self._storages.discard(operand.storage)

    def _is_read(self, call: Call, operand: Operand) -> bool:
        name = call.operator.arguments[operand.position]
        if name == "self" and call.operator.short_name.strip("_") in _IGNORE_SELF_AT_BETA_0:
            return self._argument(call, "beta") != 0
        if operand.role == Role.UPDATE:  # other written arguments are often outputs in all but name
            return operand.position == 0 or name.startswith(("running_", "exp_avg", "momentum"))
        return operand.role not in (Role.WRITE, Role.VIEW)

    def _argument(self, call: Call, name: str) -> object:
        return self.tools.source.scalars(call)[call.operator.arguments.index(name)]

    def _report(self, call: Call, operand: Operand, unwritten: _Unwritten, count: int) -> None:
        name = argument_name(call, operand)
        op = "tolist" if call.operator.short_name == EXPORT else call.operator.name
        raw_write = unwritten.wire.line if unwritten.wire else None
        write = unwritten.last_write or raw_write
        # A loop that fills a buffer piece by piece and leaves a gap has the wrong bounds.
        looped = write and (unwritten.repeats > 1 or not unwritten.last_write)
        loop = filling_loop(write, unwritten.line) if write and looped else None
        self.journal.report(
            ("uninitialized_read", unwritten.site),
            "uninitialized_read.partly" if write else "uninitialized_read",
            op,
            f"{op} read {count} of the {operand.layout.numel} elements of `{name}`, which"
            f" {unwritten.op} allocated and nothing has written.",
            [
                at_line("filled by", loop),
                at_line("allocated", unwritten.line) or at_site("allocated", unwritten.site),
                at_call("read", call),
                at_line("last written", write),
                at_caller(call),
                self.tools.allocated(operand),
            ],
            {"argument": name, "tensor": describe(operand), "unwritten_elements": count},
        )


def _may_poison(output: Operand) -> bool:
    if output.layout.on_cpu and output.nbytes > _MOST_BYTES:
        return False
    if torch.are_deterministic_algorithms_enabled():  # torch promises its own fill, of NaNs
        return not torch._C._get_deterministic_fill_uninitialized_memory()
    # Its buffers have padding that is reduced and scaled along with the rest, then dropped.
    return "/torch/distributed/" not in calling_frame().f_code.co_filename
