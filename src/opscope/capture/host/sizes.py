"""Estimate what an item of a container holds, without running any of the program's code."""

from __future__ import annotations

import builtins
import gc
import sys
import types
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from opscope.capture.holders import objects
from opscope.capture.holders.objects import Kind

_ITEM_OBJECTS, _SAMPLE_OBJECTS, _ALL_OBJECTS = 30_000, 10_000, 150_000  # the most that are visited
_LONG = 256  # a longer container is estimated from a sample of this many items
_HEADER = 16  # the collector's
_SLOTS = {dict: 60, set: 50, list: 9, deque: 9, bytearray: 1}  # what one more item costs, about
_SIZED = (dict, list, tuple, set, frozenset, deque, str, bytes, bytearray, int)
_PLAIN = {id(cls) for module in (builtins, types) for cls in vars(module).values()}
_PLAIN_MODULES = {
    *("ast", "collections", "datetime", "decimal", "functools", "itertools", "numpy", "re"),
    *("torch", "typing", "weakref", "_abc", "_asyncio", "_contextvars", "_thread"),
}
_IS_HEAP_TYPE, _IS_IMMUTABLE_TYPE = 1 << 9, 1 << 8


@dataclass
class Size:
    numpy: float = 0
    python: float = 0
    opaque: bool = False
    tensors: bool = False

    @property
    def bytes(self) -> float:
        return self.numpy + self.python

    def add(self, other: Size, times: float = 1) -> None:
        self.numpy += other.numpy * times
        self.python += other.python * times
        self.opaque |= other.opaque
        self.tensors |= other.tensors


def base_of(container: Any) -> Any:
    """The built-in class of a container, whose methods a subclass cannot have changed."""
    return next(base for base in _SLOTS if issubclass(type(container), base))


def newest_items(container: Any, count: int) -> list[tuple[Any, ...]]:
    """Each is a value alone, or a key and its value."""
    base = base_of(container)
    if base is dict:
        return list(islice(reversed(dict.items(container)), count))
    if base is bytearray:
        return []
    items = set.__iter__(container) if base is set else base.__reversed__(container)
    return list(zip(islice(items, count)))


class Sizer:
    """It counts each object once, so what items share with each other or the program falls away."""

    def __init__(self, engine: Any, left_out: Iterable[Any]) -> None:
        self._engine = engine
        self._seen = set(map(id, left_out))
        self._kinds: dict[int, tuple[Kind, Any, bool]] = {}
        self._visited = 0

    def of_slot(self, container: Any) -> Size:
        return Size(python=_SLOTS[base_of(container)])

    def of_typical(self, items: Sequence[Sequence[Any]]) -> Size:
        """The mean, but for the first item, which pays for all that they share."""
        sizes: list[Size | None] = []
        began = self._visited
        for item in items:
            if len(sizes) > 2 and self._visited - began > _SAMPLE_OBJECTS:
                break
            sizes.append(self._measure(item))
        whole = [size for size in sizes[1:] if size]
        mean = Size()
        for size in whole:
            mean.add(size, 1 / len(whole))
        return mean

    def of_instances(self, instances: Sequence[Any]) -> Size:
        """For objects that were left out, so that one does not count those that it leads to."""
        size = self.of_typical([gc.get_referents(instance) for instance in instances])
        size.python += _basic_size(type(instances[0])) + _HEADER
        size.opaque |= _is_opaque(type(instances[0]))
        return size

    def _measure(self, item: Sequence[Any]) -> Size | None:
        """None if it leads to so many objects that they must be the rest of the program."""
        size, pending = Size(), deque((part, 1.0) for part in item)
        limit = min(self._visited + _ITEM_OBJECTS, _ALL_OBJECTS)
        while pending and self._visited < limit:
            value, weight = pending.popleft()
            if id(value) in self._seen:
                continue
            self._seen.add(id(value))
            self._visited += 1
            parts = self._count(value, weight, size)
            stride = len(parts) // _LONG + 1
            stride += stride > 1 and not stride % 2  # a dict gives keys and values by turns
            pending += ((part, max(weight, stride)) for part in parts[::stride])
        return None if pending else size

    def _count(self, value: Any, weight: float, size: Size) -> Sequence[Any]:
        """Adds the object's own bytes, and gives what it refers to."""
        cls = type(value)
        if id(cls) not in self._kinds:
            sized = next((base for base in _SIZED if issubclass(cls, base)), object)
            self._kinds[id(cls)] = objects.kind_of(cls), sized, _is_opaque(cls)
        kind, sized, opaque = self._kinds[id(cls)]
        if kind in (Kind.CLASS, Kind.MODULE):
            return ()
        if kind in (Kind.TENSOR, Kind.NODE):
            size.tensors = True
            size.numpy += weight * self._unrecorded_bytes(value) if kind is Kind.TENSOR else 0
            return ()
        if kind is Kind.ARRAY:
            size.numpy += weight * sys.modules["numpy"].ndarray.__sizeof__(value)
            return [objects.array_field(value, "base"), *gc.get_referents(value)]
        own = _basic_size(cls) if sized is object else sized.__sizeof__(value)
        own += _HEADER * gc.is_tracked(value)
        size.python += weight * (own + -own % 16)
        size.opaque |= opaque
        if kind is Kind.FUNCTION:
            return objects.function_parts(value)
        parts = objects.frame_parts(value) if kind is Kind.FRAME else gc.get_referents(value)
        if cls is dict and len(parts) == len(value):
            parts += value  # the collector is not shown keys that are strings
        return parts

    def _unrecorded_bytes(self, tensor: Any) -> int:
        """A tensor over an array has no block until an operator is seen to use it."""
        base = objects.TENSOR
        if self._engine.block_of(tensor) or not base.is_cpu.__get__(tensor):
            return 0
        plain = type(tensor) is sys.modules["torch"].Tensor and not base.is_sparse.__get__(tensor)
        return base.numel(tensor) * base.element_size(tensor) if plain else 0


def _basic_size(cls: type) -> int:
    """`object.__sizeof__` would take part of a frame or a generator for a count of items."""
    return int(vars(type)["__basicsize__"].__get__(cls))


def _is_opaque(cls: type) -> bool:
    """Whether an extension defines it, so that it may hold memory that Python does not know of."""
    if objects.class_name(cls) == "_lru_list_elem":  # an entry of a bounded lru_cache
        return True
    for base in type.mro(cls):
        space = objects.class_dict(base)
        flags = vars(type)["__flags__"].__get__(base)
        in_python = flags & _IS_HEAP_TYPE and not flags & _IS_IMMUTABLE_TYPE
        if in_python and type(space.get("__new__")) is not types.BuiltinFunctionType:
            continue
        module = space.get("__module__") if flags & _IS_HEAP_TYPE else base.__module__
        plain_module = type(module) is str and module.partition(".")[0] in _PLAIN_MODULES
        if id(base) not in _PLAIN and not plain_module:
            return True
    return False


def heavy_field(engine: Any, items: Sequence[Sequence[Any]]) -> str:
    """The key or attribute under which these like items keep nearly all their bytes, if any."""
    records = [fields(item[-1]) for item in items[:4]]
    names = [name for name in records[0] if all(name in r for r in records)] if records else []
    sizer = Sizer(engine, ())
    sizes = {name: sizer.of_typical([[r[name]] for r in records]).bytes for name in names[:64]}
    heaviest = max(sizes, key=sizes.__getitem__, default="")
    return heaviest if heaviest and sizes[heaviest] > 0.9 * sum(sizes.values()) else ""


def fields(record: Any) -> dict[str, Any]:
    """Those of a dict, a named tuple, or an instance of a class of the user's."""
    cls = type(record)
    if issubclass(cls, tuple):
        names = objects.class_dict(cls).get("_fields", ())
        return dict(zip(names, tuple.__iter__(record), strict=False))
    if cls is not dict:
        field = objects.class_dict(cls).get("__dict__")
        is_users = objects.class_file(cls) is not None and type(field) is types.GetSetDescriptorType
        record = field.__get__(record) if is_users else {}
    return {name: value for name, value in list(record.items()) if type(name) is str}
