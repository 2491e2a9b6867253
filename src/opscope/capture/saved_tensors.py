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
_PYTHON_HOOKS = b"N5torch8autograd20PySavedVariableHooksE"
_WORD = ctypes.sizeof(ctypes.c_void_p)


class SavedField(NamedTuple):
    """One tensor, or one list of them, that nodes of some type save."""

    name: str
    raw: Any  # the descriptor of `_raw_saved_NAME`
    unpacked: Any  # that of `_saved_NAME`, which runs the hooks

    def read(self, node: Any, packed: bool) -> list[Any]:
        """None stands for a tensor that backward has freed, or that was never given.

        So it does for one that a hook has packed, unless `packed` asks for what the hook made.
        If the hook is written in C++, True may stand for that.
        """
        try:
            entries = _listed(self.raw.__get__(node))
            if _SHOWS_DATA:
                return [e.data if e and (packed or not e.unpack_hook) else None for e in entries]
            if hooks := list(filter(None, map(_hooks_address, filter(None, entries)))):
                return [_python_hooks(each).data if packed else None for each in hooks]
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
    """Those of the tensors that a hook has packed."""
    hooks = []
    for field in saved_fields(node_class(node)):
        with contextlib.suppress(RuntimeError):  # backward has freed them
            entries = filter(None, _listed(field.raw.__get__(node)))
            hooks += [hook for hook in map(_unpack_hook, entries) if hook is not None]
    return hooks


def _unpack_hook(saved: Any) -> Any:
    if _SHOWS_DATA:
        return saved.unpack_hook
    return _python_hooks(address).unpack if (address := _hooks_address(saved)) else None


def _listed(value: Any) -> list[Any]:
    return list(value) if type(value) is tuple else [value]


def _hooks_address(saved: Any) -> int:
    """pybind11 keeps the address of the C++ object right after the header of the Python one."""
    return _word(_word(id(saved) + object.__basicsize__) + _HOOKS_OFFSET)


class _Hooks(NamedTuple):
    unpack: Any
    data: Any  # what the pack hook returned


def _python_hooks(address: int) -> _Hooks:
    """C++'s PySavedVariableHooks is a pointer to its virtual table, the two hooks and the data.

    An extension may have a class of its own, so the name in that table's type_info is checked.
    """
    type_info = _word(_word(address) - _WORD)
    is_python = type_info and ctypes.string_at(_word(type_info + _WORD)) == _PYTHON_HOOKS
    if not is_python or not _word(address + 3 * _WORD):  # the pack hook has yet to return
        return _Hooks(None, True)
    return _Hooks(*(ctypes.py_object.from_address(address + n * _WORD).value for n in (2, 3)))


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value
