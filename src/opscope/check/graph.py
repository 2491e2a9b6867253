"""Read the autograd graph without running any of its hooks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from opscope.capture.saved_tensors import node_class, saved_fields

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


def is_compiled(node: Any) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def may_save(node: Any) -> bool:
    """A compiled graph reuses the memory that it saved."""
    return not is_compiled(node) and bool(saved_fields(node_class(node)))


def saved_tensors(node: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Those that checkpointing or offloading has packed are left out."""
    for field in saved_fields(node_class(node)):
        tensors = [] if field.name in _UNUSED else field.read(node, packed=False)
        for number, tensor in enumerate(tensors):
            if tensor is not None:
                yield f"{field.name}[{number}]" if len(tensors) > 1 else field.name, tensor
