"""Read what an autograd node saved for backward, without running any unpack hook."""

from __future__ import annotations

import contextlib
import ctypes
from functools import cache
from typing import Any, NamedTuple

import torch

_RAW = "_raw_saved_"
_SHOWS_DATA = hasattr(torch._C._autograd.SavedTensor, "data")  # torch 2.10 does not
_HOOKS_OFFSET = 56  # of `hooks_` in C++'s SavedVariable, in the releases that do not


class SavedField(NamedTuple):
    """One tensor, or one list of them, that nodes of some type save."""

    name: str
    raw: Any  # the descriptor of `_raw_saved_NAME`
    unpacked: Any  # that of `_saved_NAME`, which runs the hooks

    def read(self, node: Any, packed: bool) -> list[Any]:
        """None stands for a tensor that backward has freed, or that was never given.

        So it does for one that a hook has packed, unless `packed` asks for what the hook made.
        Where torch does not show that, True stands for it.
        """
        try:
            entries = _listed(self.raw.__get__(node))
            if _SHOWS_DATA:
                return [e.data if e and (packed or not e.unpack_hook) else None for e in entries]
            if any(map(_has_hooks, filter(None, entries))):
                return [packed or None]
            return _listed(self.unpacked.__get__(node))
        except RuntimeError as error:  # it is also raised for a tensor that was written since
            return [None] if "freed" in str(error) else []


def node_class(node: Any) -> type:
    """For a custom Function's node, the base class: the program can override nothing in that."""
    custom = issubclass(type(node), torch._C._FunctionBase)
    return torch._C._FunctionBase if custom else type(node)


@cache
def saved_fields(cls: type) -> tuple[SavedField, ...]:
    """`cls` is a result of `node_class`."""
    fields = vars(cls)
    names = [name.removeprefix(_RAW) for name in fields if name.startswith(_RAW)]
    return tuple(
        SavedField(
            name, fields[_RAW + name], fields.get(f"_saved_{name}", fields.get(f"saved_{name}"))
        )
        for name in names
    )


def unpack_hooks(node: Any) -> list[Any]:
    """Those of the tensors that a hook has packed, where torch shows them."""
    hooks = []
    for field in saved_fields(node_class(node)) if _SHOWS_DATA else ():
        with contextlib.suppress(RuntimeError):  # backward has freed them
            entries = filter(None, _listed(field.raw.__get__(node)))
            hooks += [entry.unpack_hook for entry in entries if entry.unpack_hook is not None]
    return hooks


def _listed(value: Any) -> list[Any]:
    return list(value) if type(value) is tuple else [value]


def _has_hooks(saved: Any) -> bool:
    """pybind11 keeps the address of the C++ object right after the header of the Python one."""
    variable = ctypes.c_size_t.from_address(id(saved) + object.__basicsize__).value
    return bool(ctypes.c_size_t.from_address(variable + _HOOKS_OFFSET).value)
