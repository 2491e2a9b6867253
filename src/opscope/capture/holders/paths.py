"""Put a chain of references into the words of the program's source."""

from __future__ import annotations

import functools
import gc
import re
import types
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opscope.capture.holders import edges
from opscope.capture.holders.edges import Kind
from opscope.capture.holders.roots import is_users, local_values
from opscope.capture.holders.walk import Walk

ANY = "[*]"
CACHE = type(functools.lru_cache(lambda: None))
_WORD = re.compile(r"[^\W\d]+")  # a key with a number in it is one of many
_MODULE_PARTS = ("_modules", "_parameters", "_buffers")
_MIN_REPEATS = 3
# The fields of built-in types that can be read with no effect.
_FIELDS = {"__dict__", "__traceback__", "__context__", "__cause__", "__self__", "args"}
_FIELDS |= {"cell_contents", "tb_next", "f_back", "_backward_hooks", "_post_accumulate_grad_hooks"}


class Link(NamedTuple):
    text: str
    name: str = ""  # as it would be spelled in the source


@dataclass
class Path:
    links: list[Link]
    via: str = "reference"  # or what makes it special: see docs/leaks.md
    bounded: bool = False
    in_graph: bool = False
    in_array: bool = False
    classes: set[str] = field(default_factory=set)
    files: list[str] = field(default_factory=list)
    function: types.CodeType | None = None  # that is cached, or the hook

    @property
    def text(self) -> str:
        texts = [link.text for link in self.links]
        for width in (1, 2, 3):  # a linked list
            for start in range(len(texts)):
                unit = texts[start : start + width]
                while texts[start + width : start + 2 * width] == unit != [ANY] * width and unit:
                    del texts[start : start + width]
        return "".join(texts)


class Describer:
    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self._labels: dict[int, dict[int, Link]] = {}

    def describe(self, start: Link, chain: list[Any]) -> Path:
        path = Path([start])
        attributes = False  # whether the object at hand is a dict of attributes
        for index, parent in enumerate(chain[:-1]):
            child, kind = chain[index + 1], self._walk.kind(parent)
            self._remark(path, parent, kind, chain[index + 1 :])
            link = self._link(parent, kind, child, attributes)
            attributes = link.name in ("__dict__", *_MODULE_PARTS) and type(child) is dict
            if not attributes and link.text:
                path.links.append(link)
        return path

    def _remark(self, path: Path, value: Any, kind: Kind, rest: list[Any]) -> None:
        cls = value if kind is Kind.CLASS else type(value)
        if (file := edges.class_file(cls)) is not None:
            path.classes.update(map(edges.class_name, type.mro(cls)))
            path.files.append(file)
        if kind is Kind.FUNCTION and is_users(value.__code__.co_filename):
            path.files.append(value.__code__.co_filename)
            path.function = path.function or value.__code__
        path.in_graph |= kind is Kind.NODE and not _is_attribute_of(value, rest[0])
        path.in_array |= kind is Kind.ARRAY
        if cls is CACHE:
            path.via, path.function = "cache", None
            wrapped = vars(value).get("__wrapped__")
            if type(wrapped) is types.FunctionType:
                path.function = wrapped.__code__
            path.bounded = CACHE.cache_info(value).maxsize is not None and not _keeps_objects(value)
        elif kind is Kind.FRAME and path.via == "reference":
            path.via = "traceback"
        elif issubclass(cls, dict) and path.links[-1].name.endswith("_hooks"):
            path.via = "hook" if dict.__len__(value) >= _MIN_REPEATS else path.via
        elif issubclass(cls, deque) and kind is Kind.CONTAINER:
            path.bounded |= vars(deque)["maxlen"].__get__(value) is not None
        elif kind is Kind.OBJECT and "Queue" in map(edges.class_name, type.mro(cls)):
            fields = dict(_fields(value)).get("__dict__", {})
            limit = fields.get("maxsize", fields.get("_maxsize"))
            path.bounded |= type(limit) is int and limit > 0

    def _link(self, parent: Any, kind: Kind, child: Any, attributes: bool) -> Link:
        child_kind = self._walk.kind(child)
        if child_kind is Kind.NODE and kind in (Kind.TENSOR, Kind.NODE):
            return Link(" -> grad_fn" if kind is Kind.TENSOR else "")
        if kind is Kind.NODE:
            name = edges.class_name(type(parent))
            if _is_attribute_of(parent, child):
                return Link("", "__dict__")
            return Link(f" -> {name} -> saved tensor")
        if kind is Kind.CLASS:
            return Link("", "__dict__")
        if child_kind is Kind.CLASS and child is type(parent):
            return Link("")
        if id(parent) not in self._labels:
            self._labels[id(parent)] = dict(_labels(parent, kind, attributes))
        if link := self._labels[id(parent)].get(id(child)):
            return link
        if kind is Kind.CONTAINER:
            return Link(ANY)
        if kind is Kind.TENSOR and child_kind is Kind.TENSOR:
            return Link(".grad", "grad")
        if type(parent) is CACHE:
            return Link(" -> lru_cache")
        return Link(f" -> {edges.class_name(type(child))}")


def _is_attribute_of(node: Any, value: Any) -> bool:
    return type(value) is dict and any(value is part for part in gc.get_referents(node))


def _keeps_objects(cache: Any) -> bool:
    """Whether the keys hold objects that are equal only to themselves, such as `self`."""
    keys = [key for part in gc.get_referents(cache) if type(part) is dict for key in part]
    items = [item for key in keys if type(key) is tuple for item in key]
    kinds = (Kind.OBJECT, Kind.TENSOR)
    held = {id(i) for i in items if gc.is_tracked(i) and edges.kind_of(type(i)) in kinds}
    return len(held) >= _MIN_REPEATS


def _attribute(name: str) -> Link:
    return Link(f"[{name}]" if name.isdigit() else f".{name}", name)


def _labels(parent: Any, kind: Kind, attributes: bool) -> Iterator[tuple[int, Link]]:
    """The addresses of an object's parts, with their names. A later one is a better one."""
    if issubclass(type(parent), dict):
        for key, value in list(dict.items(parent)):
            if type(key) is str and attributes:
                yield id(value), _attribute(key)
            elif type(key) is str and _WORD.fullmatch(key) and len(key) < 40:
                yield id(value), Link(f"[{key!r}]", key)
    elif issubclass(type(parent), tuple):
        names = edges.class_dict(type(parent)).get("_fields", ())
        yield from zip(map(id, tuple.__iter__(parent)), map(_attribute, names), strict=False)
    elif kind is Kind.ARRAY:
        yield id(edges.array_field(parent, "base")), Link(".base")
    elif kind is Kind.FUNCTION:
        yield from _function_labels(parent)
    elif type(parent) in (types.FrameType, types.GeneratorType, types.CoroutineType):
        frame = getattr(parent, "gi_frame", None) or getattr(parent, "cr_frame", parent)
        for name, value in local_values(frame).items() if frame else ():
            yield id(value), Link(f" -> {frame.f_code.co_name}(): {name}", name)
    if type(parent) is not CACHE:
        for name, value in _fields(parent):
            if name == "__dict__":
                yield from _labels(value, Kind.CONTAINER, attributes=True)
            hidden = name in ("cell_contents", "tb_next", "tb_frame", "f_back")
            yield id(value), Link("") if hidden else _attribute(name)


def _function_labels(function: Any) -> Iterator[tuple[int, Link]]:
    code = function.__code__
    positional = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
    for name, value in (defaults | (function.__kwdefaults__ or {})).items():
        yield id(value), Link(f" -> default argument {name}", name)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=False):
        for value in gc.get_referents(cell):
            yield id(value), Link(f" -> closure {name}", name)


def _fields(value: Any) -> Iterator[tuple[str, Any]]:
    """Slots and built-in fields, read through their descriptors and so past any property."""
    for cls in type.mro(type(value)):
        for name, descriptor in list(edges.class_dict(cls).items()):
            built_in = type(descriptor) is types.GetSetDescriptorType and name in _FIELDS
            if built_in or type(descriptor) is types.MemberDescriptorType:
                try:
                    yield name, descriptor.__get__(value)
                except (AttributeError, TypeError, ValueError):  # an empty slot or cell
                    continue
