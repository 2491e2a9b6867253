"""What each kind of object refers to, found without running any of the program's code."""

from __future__ import annotations

import gc
import sys
import types
import weakref
from collections import deque
from enum import Enum, auto
from itertools import islice
from typing import Any

import torch

from opscope.capture.holders.roots import is_users

TENSOR: Any = torch._C.TensorBase
_CONTAINERS: Any = (dict, list, tuple, set, frozenset, deque)
_SAMPLE = 2048  # items at each end of a longer container
_LEAVES = (
    *(str, bytes, bytearray, int, float, complex, range, type(None), weakref.ref),
    *(types.CodeType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(types.WrapperDescriptorType, types.MethodDescriptorType, torch.dtype, torch.device),
)


class Kind(Enum):
    LEAF = auto()
    CONTAINER = auto()
    OBJECT = auto()
    TENSOR = auto()
    ARRAY = auto()
    NODE = auto()
    CLASS = auto()
    FUNCTION = auto()
    MODULE = auto()
    FRAME = auto()


def kind_of(cls: type) -> Kind:
    """`isinstance` is never used on the program's objects, as it asks them for `__class__`."""
    if issubclass(cls, _LEAVES) and not cls.__dictoffset__:
        return Kind.LEAF
    array = getattr(sys.modules.get("numpy"), "ndarray", ())
    for kind, bases in (
        (Kind.CONTAINER, _CONTAINERS),
        (Kind.TENSOR, TENSOR),
        (Kind.ARRAY, array),
        (Kind.NODE, torch._C._FunctionBase),
        (Kind.CLASS, type),
        (Kind.FUNCTION, types.FunctionType),
        (Kind.MODULE, types.ModuleType),
        (Kind.FRAME, types.FrameType),
    ):
        if issubclass(cls, bases):
            return kind
    field = class_dict(cls).get("next_functions")
    return Kind.NODE if type(field) is types.GetSetDescriptorType else Kind.OBJECT


def class_dict(cls: type) -> Any:
    return vars(type)["__dict__"].__get__(cls)


def class_name(cls: type) -> str:
    return vars(type)["__name__"].__get__(cls)


def module_dict(module: Any) -> dict[str, Any]:
    return vars(types.ModuleType)["__dict__"].__get__(module)


def class_file(cls: type) -> str | None:
    """The user's file that defines the class: "" if unknown, and None for a library's class."""
    name = class_dict(cls).get("__module__")
    if type(name) is not str:
        return None
    module = sys.modules.get(name)
    if not issubclass(type(module), types.ModuleType):
        return ""
    file = module_dict(module).get("__file__")
    return file if is_users(file) else "" if name == "__main__" else None


def container_items(container: Any) -> list[Any]:
    """Of a long one, only those at its ends: the oldest are the ones that are looked for."""
    cls = type(container)
    for base in _CONTAINERS:
        if issubclass(cls, base) and base.__len__(container) > 2 * _SAMPLE:
            try:
                return _ends(base, container)
            except RuntimeError:  # another thread has changed it meanwhile
                return gc.get_referents(container)[: 2 * _SAMPLE]
        if cls is base:
            break
    return gc.get_referents(container)


def _ends(base: Any, container: Any) -> list[Any]:
    if base is dict:
        return [*islice(dict.keys(container), _SAMPLE), *islice(dict.values(container), _SAMPLE)]
    items = list(islice(base.__iter__(container), _SAMPLE))
    if hasattr(base, "__reversed__"):
        items += islice(base.__reversed__(container), _SAMPLE)
    return items


def is_scalar(value: Any) -> bool:
    return issubclass(type(value), TENSOR) and TENSOR.dim(value) == 0


def function_parts(function: Any) -> list[Any]:
    """All but its globals."""
    return [
        *gc.get_referents(*function.__closure__ or ()),
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
        *(part for part in gc.get_referents(function) if _is_plain_dict(part)),
    ]


def frame_parts(frame: Any) -> list[Any]:
    return [p for p in gc.get_referents(frame) if type(p) is not dict or _is_plain_dict(p)]


def _is_plain_dict(value: Any) -> bool:
    return type(value) is dict and "__builtins__" not in value and "__build_class__" not in value


def array_field(array: Any, name: str) -> Any:
    return getattr(sys.modules["numpy"].ndarray, name).__get__(array)
