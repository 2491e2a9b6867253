"""Read the autograd graph without running any of its hooks."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

SHOWS_DATA = hasattr(torch._C._autograd.SavedTensor, "data")  # torch 2.8 does not

_PREFIX = "_raw_saved_"
_UNUSED = ("running_mean", "running_var")  # every forward pass updates them, by design


def nodes_since(tensor: torch.Tensor, first: int) -> Iterator[Any]:
    """The nodes behind a tensor whose sequence numbers are `first` or later."""
    nodes: list[Any] = [tensor.grad_fn]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is not None and (number := node._sequence_nr()) >= first and number not in seen:
            seen.add(number)
            yield node
            nodes += [edge for edge, _ in node.next_functions]


def saved_names(node: Any) -> tuple[str, ...]:
    node_type: Any = type(node)
    return _saved_names(node_type)


@cache
def _saved_names(node_type: type) -> tuple[str, ...]:
    if node_type.__name__ == "CompiledFunctionBackward":  # it reuses what it saved, by design
        return ()
    names = (name.removeprefix(_PREFIX) for name in dir(node_type) if name.startswith(_PREFIX))
    return tuple(name for name in names if name not in _UNUSED)


def saved_tensors(node: Any, native: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Those that checkpointing or offloading has packed are left out."""
    for name in saved_names(node):
        try:
            raw = getattr(node, _PREFIX + name)
            entries = raw if isinstance(raw, tuple) else (raw,)
            if SHOWS_DATA:
                tensors = [e.data if e and e.unpack_hook is None else None for e in entries]
            elif native and not any(map(native.has_unpack_hook, filter(None, entries))):
                custom = isinstance(node, torch._C._FunctionBase)
                unpacked = getattr(node, f"saved_{name}" if custom else f"_saved_{name}")
                tensors = list(unpacked) if isinstance(raw, tuple) else [unpacked]
            else:
                continue
        except RuntimeError:  # a backward pass has freed them, or their version has changed
            continue
        for number, tensor in enumerate(tensors):
            if tensor is not None:
                yield f"{name}[{number}]" if isinstance(raw, tuple) else name, tensor
