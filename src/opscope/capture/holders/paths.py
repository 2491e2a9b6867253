"""Put a chain of references into the words of the program's source."""

from __future__ import annotations

import functools
import gc
import queue
import re
import types
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from opscope.capture.holders import objects
from opscope.capture.holders.objects import Kind
from opscope.capture.holders.roots import Root, is_users, local_values
from opscope.capture.holders.walk import Walk
from opscope.capture.tensors import sparse_parts

ANY = "[*]"
CACHE = type(functools.lru_cache(lambda: None))
_WORD = re.compile(r"[^\W\d]+")  # a key with a number in it is one of many
_MODULE_PARTS = ("_modules", "_parameters", "_buffers")
_TORCH_HOOKS = re.compile(
    r"_(global_)?(forward|backward|(load_)?state_dict|optimizer|post_accumulate_grad)\w*_hooks"
)
_MIN_REPEATS = 3
# The fields of built-in types that can be read with no effect.
_FIELDS = {"__dict__", "__traceback__", "__context__", "__cause__", "__self__", "args"}
_FIELDS |= {"cell_contents", "tb_next", "f_back", "_backward_hooks", "_post_accumulate_grad_hooks"}


class Link(NamedTuple):
    text: str
    name: str = ""  # as it would be spelled in the source


@dataclass
class Path:
    root: Root
    links: list[Link]
    via: str = "reference"  # or what makes it special: see `Holder.via`
    bounded: bool = False
    in_graph: bool = False
    in_array: bool = False
    ends_in_container: bool = False
    users_container: bool = False  # the object that has the container is of the user's class
    classes: set[str] = field(default_factory=set)  # the user's
    library_classes: list[str] = field(default_factory=list)  # of the object that has the container
    files: list[str] = field(default_factory=list)
    root_class: str = ""
    function: types.CodeType | None = None  # that is cached, or the hook, or the task's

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
    def __init__(self, walk: Walk, variables: dict[int, Root]) -> None:
        """`variables` has the user's names for objects, by address."""
        self._walk, self._variables = walk, variables
        self._labels: dict[int, dict[int, Link]] = {}
        self._forks: set[int] = set()
        self.frames_read: list[types.FrameType] = []

    def find_forks(self, chains: list[list[Any]]) -> None:
        """Note where the chains to like objects part: at the container that collects them."""
        children: dict[int, Counter[int]] = defaultdict(Counter)
        for chain in chains:
            for parent, child in pairwise(chain):
                children[id(parent)][id(child)] += 1
        self._forks.update(
            key for key, ways in children.items() if len(ways) > max(ways.total() / 2, 1)
        )

    def describe(self, root: Root, chain: list[Any]) -> Path:
        path = Path(root, [Link(root.prefix + root.name, root.name)])
        path.root_class = objects.class_name(type(chain[0]))
        fork = next((index for index, value in enumerate(chain) if id(value) in self._forks), None)
        attributes = False  # whether the object at hand is a dict of attributes
        obscure = bool(root.prefix) and not is_users(root.file)  # a library's private way
        for index, (parent, child) in enumerate(pairwise(chain)):
            kind = self._walk.kind(parent)
            link = self._link(parent, kind, child, attributes)
            is_item = Link(ANY) in path.links if fork is None else index > fork
            if not is_item and path.via == "reference":
                if (frame := _users_task(parent)) and link.name:
                    code = frame.f_code
                    variable = Root(link.name, code.co_filename, code.co_name)
                    return self.describe(variable, chain[index + 1 :])
                file = objects.class_file(type(parent))
                if index and obscure and file is not None and kind is not Kind.NODE:
                    name = self._variables.get(id(parent), Root("self")).name
                    return self.describe(Root(name, file), chain[index:])
                if kind in (Kind.OBJECT, Kind.CLASS) and not attributes:
                    path.library_classes = _library_classes(parent, kind)
                    path.users_container = file is not None
            self._remark(path, parent, kind, child, is_item)
            attributes = link.name in ("__dict__", *_MODULE_PARTS) and type(child) is dict
            if not attributes and link.text:
                path.links.append(link)
                in_library = bool(path.library_classes) and not path.users_container
                obscure |= in_library and link.name.startswith("_")
        if self._walk.kind(chain[-1]) is Kind.CONTAINER:
            path.ends_in_container = True
            self._remark(path, chain[-1], Kind.CONTAINER, None, False)
        return path

    def describe_cycle(self, cycle: list[Any], chain: list[Any]) -> Path:
        """`chain` goes on from the first object of the cycle."""
        first = cycle[0]
        is_function = type(first) is types.FunctionType
        root = Root(first.__name__ if is_function else objects.class_name(type(first)))
        path = self.describe(root, [*cycle, first])
        onward = self.describe(root, chain).text.removeprefix("frame -> ")
        path.links = [
            Link("cycle ("),
            *path.links,
            Link(f" -> {root.name})"),
            Link(f" -> {onward}"),
        ]
        path.via, path.in_graph, path.bounded = "cycle", False, False
        nodes = [value for value in cycle if self._walk.kind(value) is Kind.NODE]
        hooks = self._walk.autograd.unpack_hooks(nodes[0]) if len(cycle) == 2 and nodes else ()
        for hook in hooks:
            function = hook.__func__ if type(hook) is types.MethodType else hook
            path.via = "pack_hook"
            path.function = function.__code__ if type(function) is types.FunctionType else None
        return path

    def _remark(self, path: Path, value: Any, kind: Kind, child: Any, is_item: bool) -> None:
        cls = value if kind is Kind.CLASS else type(value)
        if (file := objects.class_file(cls)) is not None:
            path.classes.update(map(objects.class_name, type.mro(cls)))
            path.files.append(file)
        if kind is Kind.FUNCTION and is_users(value.__code__.co_filename):
            path.files.append(value.__code__.co_filename)
            path.function = path.function or value.__code__
        path.in_graph |= kind is Kind.NODE and not _is_attribute_of(value, child)
        path.in_array |= kind is Kind.ARRAY
        if cls is CACHE:
            path.via, path.function = "cache", None
            wrapped = vars(value).get("__wrapped__")
            if type(wrapped) is types.FunctionType:
                path.function = wrapped.__code__
            path.bounded = CACHE.cache_info(value).maxsize is not None and not _keeps_objects(value)
        elif is_item and path.via == "reference" and (frame := _users_task(value)):
            path.via, path.function = "task", frame.f_code
        elif kind is Kind.FRAME and path.via == "reference":
            path.via = "traceback"
        elif issubclass(cls, dict) and _TORCH_HOOKS.fullmatch(path.links[-1].name):
            path.via = "hook" if dict.__len__(value) >= _MIN_REPEATS else path.via
        elif issubclass(cls, deque) and kind is Kind.CONTAINER:
            path.bounded |= vars(deque)["maxlen"].__get__(value) is not None
        elif kind is Kind.OBJECT and (file is None or queue.Queue in type.mro(cls)):
            path.bounded |= _has_maxsize(value)
        elif kind is Kind.TENSOR and objects.TENSOR.is_sparse.__get__(value):
            path.via = path.via if objects.TENSOR.is_coalesced(value) else "uncoalesced"

    def _link(self, parent: Any, kind: Kind, child: Any, attributes: bool) -> Link:
        child_kind = self._walk.kind(child)
        if child_kind is Kind.NODE and kind in (Kind.TENSOR, Kind.NODE):
            return Link(" -> grad_fn" if kind is Kind.TENSOR else "")
        if kind is Kind.NODE:
            if _is_attribute_of(parent, child):
                return Link("", "__dict__")
            name = objects.class_name(type(parent))
            return Link(f" -> {name} -> {'leaf' if name == 'AccumulateGrad' else 'saved tensor'}")
        if kind is Kind.CLASS:
            return Link("", "__dict__")
        if child_kind is Kind.CLASS and child is type(parent):
            return Link("")
        if type(parent) is dict and id(parent) in self._forks and not attributes:
            return Link(ANY)
        if id(parent) not in self._labels:
            self._labels[id(parent)] = dict(_labels(parent, kind, attributes))
            self.frames_read += filter(None, [_frame_of(parent)])
        if link := self._labels[id(parent)].get(id(child)):
            return link
        if kind is Kind.CONTAINER:
            return Link(ANY)
        if kind is Kind.TENSOR and child_kind is Kind.TENSOR:
            return Link("") if sparse_parts(parent) else Link(".grad", "grad")
        if type(parent) is CACHE:
            return Link(" -> lru_cache")
        if type(child) in (types.BuiltinFunctionType, types.CoroutineType, types.GeneratorType):
            return Link("")
        return Link(f" -> {objects.class_name(type(child))}")


def _frame_of(value: Any) -> types.FrameType | None:
    if type(value) is types.GeneratorType:
        return value.gi_frame
    if type(value) is types.CoroutineType:
        return value.cr_frame
    return value if type(value) is types.FrameType else None


def _users_task(value: Any) -> types.FrameType | None:
    """The frame of a coroutine of the user's."""
    frame = _frame_of(value) if type(value) is types.CoroutineType else None
    return frame if frame and is_users(frame.f_code.co_filename) else None


def _library_classes(value: Any, kind: Kind) -> list[str]:
    classes = type.mro(value if kind is Kind.CLASS else type(value))
    modules = [objects.class_dict(cls).get("__module__") for cls in classes]
    return [
        f"{module}.{objects.class_name(cls)}"
        for cls, module in zip(classes, modules, strict=True)
        if type(module) is str and module != "abc" and objects.class_file(cls) is None
    ]


def _has_maxsize(value: Any) -> bool:
    """As the queues of the standard library and the caches of cachetools do."""
    attributes = dict(_fields(value)).get("__dict__")
    return type(attributes) is dict and any(
        type(name) is str and name.endswith("maxsize") and type(limit) is int and limit > 0
        for name, limit in list(attributes.items())
    )


def _is_attribute_of(node: Any, value: Any) -> bool:
    return type(value) is dict and any(value is part for part in gc.get_referents(node))


def _keeps_objects(cache: Any) -> bool:
    """Whether the keys hold objects that are equal only to themselves, such as `self`."""
    keys = [key for part in gc.get_referents(cache) if type(part) is dict for key in part]
    items = [item for key in keys if type(key) is tuple for item in key]
    kinds = (Kind.OBJECT, Kind.TENSOR)
    held = {id(i) for i in items if gc.is_tracked(i) and objects.kind_of(type(i)) in kinds}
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
        names = objects.class_dict(type(parent)).get("_fields", ())
        yield from zip(map(id, tuple.__iter__(parent)), map(_attribute, names), strict=False)
    elif kind is Kind.ARRAY:
        yield id(objects.array_field(parent, "base")), Link(".base")
    elif kind is Kind.FUNCTION:
        yield from _function_labels(parent)
    elif frame := _frame_of(parent):
        for name, value in local_values(frame).items():
            yield id(value), Link(f" -> {frame.f_code.co_name}(): {name}", name)
    if type(parent) is not CACHE:
        for name, value in _fields(parent):
            if name == "__dict__":
                yield from _labels(value, Kind.CONTAINER, attributes=True)
            hidden = name in ("cell_contents", "tb_next", "tb_frame", "f_back")
            hidden |= type(parent) is types.BuiltinFunctionType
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
        for name, descriptor in list(objects.class_dict(cls).items()):
            built_in = type(descriptor) is types.GetSetDescriptorType and name in _FIELDS
            if built_in or type(descriptor) is types.MemberDescriptorType:
                try:
                    yield name, descriptor.__get__(value)
                except (AttributeError, TypeError, ValueError):  # an empty slot or cell
                    continue
