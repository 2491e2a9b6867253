"""Run the user's code before and after every operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch

from opscope.capture.hooks.calls import WRITES, Call, Operand
from opscope.capture.hooks.delivery import Observer, Source, current_source
from opscope.capture.hooks.stack import user_line
from opscope.log.codes import Role

Self = TypeVar("Self", bound="OpHook")

_AUTOGRAD = torch._C.DispatchKeySet(torch._C.DispatchKey.AutogradFunctionality)


class Argument(NamedTuple):
    """What one tensor is to an operator."""

    name: str  # in the schema; an unnamed return value is "result", or "result0" and so on
    role: str  # "read" or "write"


class Op:
    """One call of an operator. It holds no tensor, so a hook may keep it."""

    def __init__(self, call: Call) -> None:
        operator = call.operator
        self.name: str = operator.name
        self.schema: torch.FunctionSchema = operator.schema
        here = user_line()
        self.file: str | None = here[0] if here else None
        self.line: int | None = here[1] if here else None
        self.stream = _stream(call.inputs)
        self.inputs: list[Argument] = [
            Argument(
                operator.arguments[operand.position],
                "write" if operand.role in WRITES else "read",
            )
            for operand in call.inputs
        ]
        self.outputs: list[Argument] = []
        self.argument: Argument | None = None  # of the tensor that `pre` or `post` was given
        self.failed = False

    def __repr__(self) -> str:
        return f"<Op {self.name} at {self.file}:{self.line}>"


class OpHook:
    """Override any of the four methods, and use the hook in a `with` statement."""

    def begin(self, op: Op) -> None:
        """Before the operator runs."""

    def pre(self, op: Op, tensor: torch.Tensor) -> None:
        """For each input tensor, in order."""

    def post(self, op: Op, tensor: torch.Tensor) -> None:
        """For each output tensor, in order."""

    def end(self, op: Op) -> None:
        """After the operator, even if it raised."""

    def __enter__(self: Self) -> Self:
        adapter = _Adapter(self, current_source())
        _entered.append(adapter)
        adapter.source.observe(adapter, True)
        return self

    def __exit__(self, *_: object) -> None:
        adapter = next(adapter for adapter in reversed(_entered) if adapter.hook is self)
        _entered.remove(adapter)
        adapter.source.observe(adapter, False)


class _Adapter(Observer):
    def __init__(self, hook: OpHook, source: Source) -> None:
        self.hook, self.source = hook, source

    def begin(self, call: Call) -> None:
        op = call.state[self] = Op(call)
        with _no_graph():
            self.hook.begin(op)
            self._each(self.hook.pre, op, call, call.inputs, op.inputs)

    def end(self, call: Call) -> None:
        op: Op = call.state[self]
        op.failed = call.failed
        op.stream = _stream(call.outputs) if op.stream is None else op.stream
        op.outputs = [_result(call, operand) for operand in call.outputs]
        with _no_graph():
            try:
                self._each(self.hook.post, op, call, call.outputs, op.outputs)
            finally:
                self.hook.end(op)

    def _each(
        self,
        method: Callable[[Op, torch.Tensor], None],
        op: Op,
        call: Call,
        operands: Sequence[Operand],
        arguments: list[Argument],
    ) -> None:
        if getattr(method, "__func__", None) in (OpHook.pre, OpHook.post):
            return
        try:
            for operand, op.argument in zip(operands, arguments, strict=True):
                method(op, self.source.tensor(operand, call.operator.class_undecided))
        finally:
            op.argument = None


_entered: list[_Adapter] = []


def _no_graph() -> torch._C._ExcludeDispatchKeyGuard:
    """Unlike `no_grad`, it leaves the program's grad mode for the hook to see."""
    return torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD)


def _result(call: Call, operand: Operand) -> Argument:
    returns = call.operator.schema.returns
    alias = returns[operand.position].alias_info if operand.position < len(returns) else None
    viewed = operand.role == Role.VIEW and not (alias and alias.is_write)
    return Argument(call.operator.return_name(operand.position), "read" if viewed else "write")


def _stream(operands: Sequence[Operand]) -> torch.Stream | None:
    devices = (o.layout.device for o in operands if o.storage and not o.layout.on_cpu)
    device = next(devices, None)
    return torch.accelerator.current_stream(device) if device else None
