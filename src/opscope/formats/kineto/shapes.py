"""The input tensors of operators, in a trace made with `record_shapes`."""

from __future__ import annotations

from typing import Annotated

import msgspec
import numpy as np

from opscope.trace.model import Accesses, Layout, Trace
from opscope.trace.table import Column

_Extent = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
# The profiler writes C++ type names; arguments of any other type are not tensors.
_DTYPES = {
    "float": ("float32", 4),
    "double": ("float64", 8),
    "c10::Half": ("float16", 2),
    "c10::BFloat16": ("bfloat16", 2),
    "c10::Float8_e4m3fn": ("float8_e4m3fn", 1),
    "c10::Float8_e5m2": ("float8_e5m2", 1),
    "c10::complex<float>": ("complex64", 8),
    "c10::complex<double>": ("complex128", 16),
    **dict.fromkeys(["long", "long int", "long long", "__int64"], ("int64", 8)),
    "int": ("int32", 4),
    **dict.fromkeys(["short", "short int"], ("int16", 2)),
    "signed char": ("int8", 1),
    "unsigned char": ("uint8", 1),
    "bool": ("bool", 1),
}


def input_accesses(trace: Trace, shapes: Column, texts: list[tuple[bytes, bytes]]) -> Accesses:
    """`shapes` has each operator's row of `texts`. The trace does not name the tensors' blocks."""
    layouts: list[int] = []
    start, count = np.zeros(len(texts), np.int64), np.zeros(len(texts), np.int64)
    for number in np.flatnonzero(np.bincount(shapes)):
        start[number] = len(layouts)
        layouts += map(trace.layouts.add, _layouts(*texts[number]))
        count[number] = len(layouts) - start[number]
    ops = np.flatnonzero((count > 0)[shapes]).astype(np.int32)
    shapes = shapes[ops]
    counts = count[shapes]
    position = np.repeat(start[shapes] + counts - counts.cumsum(), counts)
    position += np.arange(len(position))
    return Accesses(op=np.repeat(ops, counts), layout=np.array(layouts, np.int32)[position])


def _layouts(dims: bytes, types: bytes) -> list[Layout]:
    try:
        names, shapes = msgspec.json.decode(types, type=list[str]), msgspec.json.decode(dims)
        return [
            Layout(dtype[0], msgspec.convert(shape, tuple[_Extent, ...]), None, dtype[1])
            for name, shape in zip(names, shapes, strict=True)
            if (dtype := _DTYPES.get(name))
        ]
    except (msgspec.MsgspecError, ValueError, TypeError, RecursionError):
        return []  # shapes are a detail, which no total depends on
