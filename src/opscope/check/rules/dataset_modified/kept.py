"""Find the tensors and arrays that a data set keeps, and tell which elements changed."""

from __future__ import annotations

import functools
import gc
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from opscope.capture.fallback.blocks import plain_storage
from opscope.common.paths import Owner, owner

_MOST_OBJECTS = 4096  # in one search
_MOST_ITEMS = 512  # of one container, besides those of the samples that are being loaded
_MOST_BYTES = 1 << 24  # of one array, besides its rows for those samples
_MOST_DEPTH = 8
_LEAVES = (str, bytes, int, float, type(None), type, ModuleType, torch.nn.Module)
_CACHED_FUNCTION = type(functools.cache(len))


@dataclass(eq=False)
class Kept:
    """One tensor or array. Use it only while operators are muted."""

    array: Any
    path: str  # as in `Clips.frames[...]`, the same for all the items of a container
    per_sample: bool  # it belongs to one sample, or has a row for each
    sample: int | None  # that one sample
    has_rows: bool
    rows: list[int] | None = None  # those that are read, if not all are
    before: Any = None

    def read(self) -> Any:
        """A copy, as a NumPy array. The program's own tensor must never be given to `numpy()`."""
        part = self.array if self.rows is None else self.array[self.rows]
        if self.rows is None and part.nbytes > _MOST_BYTES:
            while part.nbytes > _MOST_BYTES * len(part):
                part = part[0]
            part = part[: _MOST_BYTES * len(part) // part.nbytes]
        if not torch.is_tensor(part):
            return part.copy()
        narrow = part.is_floating_point() and part.element_size() < 4  # NumPy lacks some of them
        return part.detach().to("cpu", torch.float32 if narrow else None, copy=True).numpy()

    def compare(self) -> tuple[Any, Any] | None:
        """The values now and a mask of those that differ from `before`, if any do."""
        now, before = self.read(), self.before
        if now.shape != before.shape or now.tobytes() == before.tobytes():
            return None
        changed = (now != before) & ((now == now) | (before == before))
        return (now, changed) if changed.any() else None

    @property
    def is_shared(self) -> bool:
        """Whether other processes see a write to it."""
        value = self.array
        while value is not None and not torch.is_tensor(value):
            if type(value).__module__ == "mmap":
                return True
            if getattr(value, "mode", None) == "c":  # a copy-on-write memmap
                return False
            value = value.obj if isinstance(value, memoryview) else getattr(value, "base", None)
        return value is not None and value.is_cpu and value.is_shared()


def find_kept(roots: list[Any], samples: list[int], sizes: set[int]) -> list[Kept]:
    """`sizes` are the lengths of the data sets, by which a sample's own memory is recognised."""
    found, seen = [], set[int]()
    pending: deque[tuple[Any, str, bool, int | None, int]] = deque(
        (root, getattr(root, "__qualname__", type(root).__name__), False, None, 0) for root in roots
    )
    while pending and len(seen) < _MOST_OBJECTS:
        value, path, per_sample, sample, depth = pending.popleft()
        if id(value) in seen or depth > _MOST_DEPTH:
            continue
        seen.add(id(value))
        if _is_array(value):
            if not _is_writable_data(value):
                continue
            has_rows = not per_sample and value.ndim > 0 and len(value) in sizes
            kept = Kept(value, path, per_sample or has_rows, sample, has_rows)
            if has_rows and samples and value.nbytes > _MOST_BYTES:
                kept.rows = [each for each in samples if 0 <= each < len(value)]
            found.append(kept)
            continue
        for step, inner, key, count in _contents(value, samples):
            if not issubclass(type(inner), _LEAVES):
                own = not per_sample and (
                    count in sizes or (count > len(samples) and key in samples)
                )
                number = key if own and key in samples else sample
                pending.append((inner, path + step, per_sample or own, number, depth + 1))
    return found


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return issubclass(type(value), (torch.Tensor, numpy.ndarray) if numpy else torch.Tensor)


def _is_writable_data(array: Any) -> bool:
    if torch.is_tensor(array):
        plain = plain_storage(array) is not None and not (array.is_meta or array.is_quantized)
        return plain and array.numel() > 0
    return array.flags.writeable and array.dtype.kind in "biufc" and array.size > 0


def _contents(value: Any, samples: list[int]) -> Iterator[tuple[str, Any, int | None, int]]:
    """Each with its step in a path, its number if it has one, and how many there are like it."""
    kind = type(value)
    if issubclass(kind, dict):
        wanted = (key for key in samples if dict.__contains__(value, key))
        for key in (*wanted, *islice(dict.keys(value), _MOST_ITEMS)):
            size = dict.__len__(value)
            named = isinstance(key, str) and key.isidentifier() and size <= 16
            step, number = f"[{key!r}]" if named else "[...]", key if type(key) is int else None
            yield step, dict.get(value, key), number, size
    elif issubclass(kind, (list, tuple, deque)):
        size = len(value)
        wanted = (number for number in samples if 0 <= number < size)
        for number in (*wanted, *range(min(size, _MOST_ITEMS))):
            yield (
                f"[{number}]" if kind is tuple and size <= 16 else "[...]",
                value[number],
                number,
                size,
            )
        return
    elif kind is FunctionType:
        yield from _used_by(value)
        return
    elif kind in (MethodType, functools.partial, _CACHED_FUNCTION) or _is_pandas(kind):
        yield from (("", inner, None, -1) for inner in gc.get_referents(value)[:_MOST_ITEMS])
        return
    if kind.__dictoffset__:
        for name, inner in list(object.__getattribute__(value, "__dict__").items()):
            yield f".{name}", inner, None, -1
    if issubclass(kind, torch.utils.data.Dataset) or "__getitem__" in vars(kind):
        for each in kind.__mro__:
            for name, inner in vars(each).items():
                if type(inner) in (FunctionType, _CACHED_FUNCTION) or _is_array(inner):
                    yield f".{name}", inner, None, -1


def _used_by(function: FunctionType) -> Iterator[tuple[str, Any, None, int]]:
    """The globals and the enclosed variables of a function of the program's."""
    code = function.__code__
    if owner(code.co_filename) == Owner.USER:
        for name in code.co_names:
            yield f": {name}", function.__globals__.get(name), None, -1
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield from ((f": {name}", inner, None, -1) for inner in gc.get_referents(cell))


def _is_pandas(kind: type) -> bool:
    return kind.__module__.startswith("pandas.")
