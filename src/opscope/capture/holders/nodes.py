"""What an autograd node refers to, found without running any unpack hook."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from opscope.capture.holders.edges import class_dict

_RAW = "_raw_saved_"
_SHOWS_DATA = hasattr(torch._C._autograd.SavedTensor, "data")


class Parts(NamedTuple):
    before: list[Any]  # the nodes that made its inputs
    saved: list[Any]
    spent: bool  # backward has released what it saved
    number: int


class Nodes:
    def __init__(self, has_unpack_hook: Callable[[Any], bool] | None) -> None:
        self._has_unpack_hook = has_unpack_hook
        self.sees_saved = _SHOWS_DATA or has_unpack_hook is not None

    def parts(self, node: Any) -> Parts:
        custom = issubclass(type(node), torch._C._FunctionBase)
        cls: Any = torch._C._FunctionBase if custom else type(node)
        inputs, fields, number = _descriptors(cls)
        values: list[Any] = []
        for raw, unpacked in fields if self.sees_saved else ():
            try:
                values += self._saved(node, raw, unpacked)
            except RuntimeError as error:
                values += [None] * ("freed" in str(error))
        saved = [value for value in values if value is not None]
        try:
            before = [edge[0] for edge in inputs.__get__(node) if edge[0] is not None]
            return Parts(before, saved, bool(values) and not saved, number(node))
        except RuntimeError:  # a custom Function's context that has outlived its node
            return Parts([], saved, False, -1)

    def _saved(self, node: Any, raw: Any, unpacked: Any) -> list[Any]:
        items = _listed(raw.__get__(node))
        if _SHOWS_DATA:
            return [item and item.data for item in items]  # under hooks, what the pack hook made
        assert self._has_unpack_hook
        hooked = any(map(self._has_unpack_hook, filter(None, items)))
        return [True] if hooked else _listed(unpacked.__get__(node))


def _listed(value: Any) -> list[Any]:
    return list(value) if type(value) is tuple else [value]


@cache
def _descriptors(cls: type) -> tuple[Any, list[tuple[Any, Any]], Any]:
    """Those of a C++ node, or those that every custom Function's node has."""
    fields = class_dict(cls)
    names = [name.removeprefix(_RAW) for name in fields if name.startswith(_RAW)]
    saved = [(fields[_RAW + n], fields.get(f"_saved_{n}", fields.get(f"saved_{n}"))) for n in names]
    return fields["next_functions"], saved, fields["_sequence_nr"]
