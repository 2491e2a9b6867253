"""What an autograd node refers to, found without running any of the program's code."""

from __future__ import annotations

from typing import Any, NamedTuple

from opscope.capture.saved_tensors import node_class, saved_fields


class NodeParts(NamedTuple):
    before: list[Any]  # the nodes that made its inputs
    saved: list[Any]
    spent: bool  # backward has released what it saved
    number: int


def node_parts(node: Any) -> NodeParts:
    cls: Any = node_class(node)
    values = [value for field in saved_fields(cls) for value in field.read(node, packed=True)]
    saved = [value for value in values if value is not None]
    try:
        before = [edge[0] for edge in cls.next_functions.__get__(node) if edge[0] is not None]
        return NodeParts(before, saved, bool(values) and not saved, cls._sequence_nr(node))
    except RuntimeError:  # a custom Function's context that has outlived its node
        return NodeParts([], saved, False, -1)
