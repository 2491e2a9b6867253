"""Find the tensors that hold a value's memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch

_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_MAX_DEPTH = 12
_TENSOR: Any = torch._C.TensorBase
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


def tensors_in(value: Any, attributes: bool = False) -> Iterable[torch.Tensor]:
    """Through containers and wrapper subclasses, and through objects' attributes if asked."""
    if type(value) in _PLAIN:
        return (value,)
    if type(value) is dict and _PLAIN.issuperset(map(type, items := list(value.values()))):
        return items
    return _search(value, attributes)


def sparse_parts(tensor: Any) -> list[torch.Tensor]:
    """The indices and values of a sparse tensor. This runs operators: mute them."""
    layout = _TENSOR.layout.__get__(tensor)
    if layout not in _SPARSE_PARTS:
        return []
    with torch.no_grad():
        return [getattr(_TENSOR, name)(tensor) for name in _SPARSE_PARTS[layout]]


def _search(value: Any, attributes: bool) -> Iterator[torch.Tensor]:
    seen: set[int] = set()
    pending = [(value, 0)]
    while pending:
        value, depth = pending.pop()
        kind = type(value)
        if kind in _PLAIN:
            yield value
            continue
        if id(value) in seen or depth > _MAX_DEPTH:
            continue
        seen.add(id(value))
        inner: Any = ()
        if issubclass(kind, torch.Tensor):
            yield value
            if hasattr(kind, "__tensor_flatten__"):
                inner = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
        elif issubclass(kind, dict):
            inner = list(dict.values(value))
        elif issubclass(kind, (list, tuple, set, frozenset, deque)):
            inner = list(value)
        elif attributes and not issubclass(kind, (type, ModuleType)):
            inner = list(getattr(value, "__dict__", {}).values())
        pending += [(item, depth + 1) for item in inner]
