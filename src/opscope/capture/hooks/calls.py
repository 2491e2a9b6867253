"""An operator's call as observers see it, the same from either engine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import IntFlag
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from opscope.capture import roles
from opscope.log.codes import Role, dtype_name

# Operators that ship with torch. Any other is a custom one, whose insides are the user's business.
TORCH_NAMESPACES = (
    *("aten", "prim", "prims", "profiler", "quantized", "_quantized", "sparse", "mkldnn", "mkl"),
    *("mkldnn_prepacked", "onednn", "prepacked", "c10d", "_c10d_functional", "c10d_functional"),
    *("_c10d_functional_autograd", "_dtensor", "symm_mem", "fsdp", "inductor", "inductor_prims"),
    *("rngprims", "debugprims", "streams"),
)
_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "symm_mem", "fsdp")
WRITES = (Role.WRITE, Role.UPDATE)
_NO_DATA = (Role.VIEW, roles.VIEW_OR_READ)
# torch runs these while it builds a Parameter or a subclass, and gives the result its class later.
_CLASS_UNDECIDED = ("detach", "alias", "empty", "to", "lift_fresh", "set_")
_FLOATING = frozenset(("float16", "bfloat16", "float32", "float64", "complex64", "complex128"))


class Screen(IntFlag):
    """What native/screen.h tests of an operator, which is delivered only if a test fails.

    Damage to a red zone, an exception and a storage that is attended to all count as failures.
    """

    NOTHING = 0
    DELIVER = 1  # always
    DELIVER_IN_FORWARD = 2
    INPUTS_UNCHANGED = 4
    FINITE = 8
    NO_GRAPH = 16  # it made no autograd node
    FRESH_OUTPUTS = 32
    NO_OVERLAP = 64  # and, in forward, no view of it has two elements at one address


class Layout:
    """How a tensor's elements lie in memory. Strides count elements, and `extent` bytes."""

    def __init__(
        self,
        dtype: str,
        itemsize: int,
        device: str,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
    ) -> None:
        self.dtype = dtype_name(dtype)
        self.itemsize, self.device, self.shape, self.strides = itemsize, device, shape, strides
        self.on_cpu = device == "cpu"
        self.floating = self.dtype in _FLOATING
        self.numel = math.prod(shape)
        reach, self.may_repeat = 1, False  # False proves that no two elements share an address
        for stride, size in sorted(zip(strides, shape, strict=True)):
            if size > 1:
                self.may_repeat |= stride < reach
                reach += stride * (size - 1)
        self.extent = reach * itemsize
        self.dense = reach == self.numel and not self.may_repeat
        self.key = (itemsize, device, shape, strides)


class Operand(NamedTuple):
    """One tensor of a call. Its addresses hold only until the call has ended."""

    position: int  # of its argument, or of its return value, in the schema
    role: int  # a Role; an output has Role.VIEW if it is in the storage of an input
    impl: int  # the address of its TensorImpl
    storage: int  # that of its StorageImpl, or 0 if it has no elements at plain addresses
    base: int  # where the storage's data begins
    nbytes: int  # of the storage
    address: int  # of its first element
    layout: Layout  # None if `storage` is 0
    exposed: bool  # NumPy, another process or some other owner can reach the memory
    opaque: bool  # it has elements, but not at plain addresses: sparse, meta, a subclass...
    held: torch.Tensor | None  # the native engine makes no Python object until it is asked

    @property
    def whole(self) -> bool:
        return self.layout.dense and self.layout.extent == self.nbytes


class Operator:
    def __init__(self, schema: Any) -> None:
        self.schema = schema
        self.base_name: str = schema.name
        self.name = ".".join(filter(None, (schema.name, schema.overload_name)))
        self.namespace, _, self.short_name = self.base_name.partition("::")
        self.custom = self.namespace not in TORCH_NAMESPACES
        self.collective = self.namespace in _COLLECTIVES
        self.arguments: list[str] = [argument.name for argument in schema.arguments]
        self.aliased_returns = [value.alias_info is not None for value in schema.returns]
        self.output_role = roles.output_role(schema)
        given = roles.argument_roles(schema, [None] * len(self.arguments))
        self.roles = {
            role
            for role, argument in zip(given, schema.arguments, strict=True)
            if "Tensor" in str(argument.type)
        }
        self.writes = not self.roles.isdisjoint(WRITES)
        # It may return a view, and otherwise it copies: `t`, `reshape`, `to`.
        self.views = bool(self.roles) and not self.custom and self.roles.issubset(_NO_DATA)
        self.class_undecided = self.namespace == "aten" and self.short_name in _CLASS_UNDECIDED

    def return_name(self, position: int) -> str:
        returns = self.schema.returns
        name = returns[position].name if position < len(returns) else ""
        return name or ("result" if len(returns) == 1 else f"result{position}")


_operators: dict[str, Operator] = {}


def operator_of(schema: Any) -> Operator:
    """Keyed by the schema's text, as a library can be unloaded and its names defined again."""
    text = str(schema)
    return _operators.get(text) or _operators.setdefault(text, Operator(schema))


layout_of = lru_cache(maxsize=1 << 14)(Layout)


class Call:
    """`inputs` are as they were before the operator ran, and `after` the same tensors since."""

    __slots__ = (
        *("after", "error", "failed", "handle", "inputs", "observers", "operator", "outer"),
        *("outputs", "site", "state", "screened", "beside_screened"),
    )

    def __init__(
        self,
        operator: Operator,
        inputs: Sequence[Operand],
        site: int,
        outer: Call | None,
        handle: Any,
    ) -> None:
        self.operator, self.inputs, self.site, self.handle = operator, inputs, site, handle
        self.outer = outer  # the custom operator or the subclass's operator that made this call
        self.after: Sequence[Operand] = inputs
        self.outputs: Sequence[Operand] = ()
        self.failed = False
        self.observers: Sequence[Any] = ()
        self.state: dict[Any, Any] = {}  # what each observer carries from the begin to the end
        self.error: BaseException | None = None  # an observer's, to be raised after the operator
        # Of an operator that is delivered only after it ran, for each input: its range before, if
        # it was updated, or its digest before, if it was to be read and has changed.
        self.screened: Sequence[Any] | None = None
        self.beside_screened = False  # another thread is in an operator that was not delivered
