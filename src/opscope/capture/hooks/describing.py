"""Describe a call from what a dispatch mode sees, as native/operands.h does in C++."""

from __future__ import annotations

from typing import Any

import torch

from opscope.capture import roles
from opscope.capture.fallback.blocks import plain_storage
from opscope.capture.fallback.dispatch import flatten, schema_values
from opscope.capture.faults import contained
from opscope.capture.hooks import calls
from opscope.capture.hooks.calls import Call, Operand, Operator
from opscope.log.codes import Role


def describe_tensor(tensor: torch.Tensor, position: int, role: int) -> Operand:
    with torch._C.DisableTorchFunction():
        flat = (
            tensor.is_cpu
            or tensor.is_cuda
            or tensor.device.type in ("xpu", torch._C._get_privateuse1_backend_name())
        )
        storage = plain_storage(tensor) if flat else None
        nbytes = 0 if storage is None else storage.nbytes()
        if storage is not None and tensor.numel():
            size, dtype = tensor.element_size(), str(tensor.dtype).removeprefix("torch.")
            layout = calls.layout_of(
                dtype, size, str(tensor.device), tuple(tensor.size()), tensor.stride()
            )
            base, offset = storage.data_ptr(), int(tensor.storage_offset()) * size
            if offset + layout.extent <= nbytes:
                place = storage._cdata, base, nbytes, base + offset, layout
                exposed = not storage.resizable()
                return Operand(position, role, tensor._cdata, *place, exposed, False, tensor)
        opaque = tensor.is_nested or tensor._has_symbolic_sizes_strides or bool(tensor.numel())
        nowhere: Any = (0, 0, nbytes, 0, None)
        return Operand._make((position, role, tensor._cdata, *nowhere, False, opaque, tensor))


_built_in: dict[Any, Operator] = {}


def describe_call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """From what a dispatch mode is given."""
    schema = func._schema
    operator = _built_in.get(func) or calls.operator_of(schema)
    if not operator.custom:
        _built_in[func] = operator
    values = schema_values(schema, args, kwargs)
    inputs = [
        describe_tensor(tensor, position, role)
        for position, role in enumerate(roles.argument_roles(schema, values))
        for tensor in flatten(values[position])
    ]
    return Call(operator, inputs, 0, None, values)


@contained
def describe_results(call: Call, result: Any) -> tuple[list[Operand], list[Operand]]:
    """The inputs as they are now, and the outputs."""
    after = [describe_tensor(o.held, o.position, o.role) for o in call.inputs if o.held is not None]
    operator, given = call.operator, {operand.storage for operand in after} - {0}
    values = result if len(operator.aliased_returns) > 1 and result else [result]
    outputs = [
        describe_tensor(tensor, position, operator.output_role)
        for position, value in enumerate(values)
        for tensor in flatten(value)
    ]
    return after, [o._replace(role=Role.VIEW) if o.storage in given else o for o in outputs]
