"""List the objects that the collector tracks, without harm to other threads.

A thread's `tuple(...)` raises SystemError if anything else refers to its unfinished result, as the
list from `gc.get_objects` does. Here that list is filled, filtered and emptied within a single
bytecode, so no other thread runs meanwhile.
"""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Iterator
from functools import partial
from itertools import chain, compress, repeat
from operator import add, eq, is_not, not_
from typing import Any

import torch
from torch._C import TensorBase

from opscope.capture.collector import other_threads

# Before 2.10, the object of a tensor that only C++ holds does not keep it alive. If it is freed
# while a list here has that object, torch warns in the program. So such objects are left out.
_BORROWS = torch.__version__ < "2.10"


def instances(classes: tuple[type, ...]) -> list[Any]:
    """It goes by type: `isinstance` would ask lazy proxies for their class, and so wake them."""
    return _chosen(None, classes, wanted=True, borrowed=False)


def tracked_objects(generations: tuple[int, ...] = (), borrowed: bool = False) -> list[Any]:
    """While there are other threads, tuples are left out.

    `borrowed` asks for the tensors that only C++ holds too, for which backward must be held up.
    """
    if not generations:
        return _tracked(None, borrowed)
    first, *others = generations
    # Each list is made after those that it holds, so that none is in a cycle.
    return _tracked(first, borrowed) + (tracked_objects(tuple(others), borrowed) if others else [])


def _tracked(generation: int | None, borrowed: bool) -> list[Any]:
    if other_threads():
        return _chosen(generation, (tuple,), wanted=False, borrowed=borrowed)
    if borrowed or not _BORROWS:
        return gc.get_objects(generation)
    return _chosen(generation, (), wanted=False, borrowed=False)


def _chosen(
    generation: int | None, classes: tuple[type, ...], wanted: bool, borrowed: bool
) -> list[Any]:
    objects: list[Any] = []
    matching: list[Any] = []
    tensors: list[Any] = []
    fills: list[Any] = [map(gc.get_objects, [generation])]
    chosen = _among(objects, classes, wanted)
    if _BORROWS and not borrowed:
        fills += [chosen], [_among(matching, (TensorBase,), True)]
        chosen = chain(_among(matching, (TensorBase,), False), _owning(tensors))
    lists = objects, matching, tensors
    fill = map(list.extend, lists, chain(*fills))
    # The result is made last, or it would be among the objects and hold itself.
    steps = chain(fill, map(list, [chosen]), map(list.clear, lists))
    found: Any
    (found,) = filter(partial(is_not, None), steps)
    return found


def _among(objects: list[Any], classes: tuple[type, ...], wanted: bool) -> Iterator[Any]:
    matches = map(issubclass, map(type, objects), repeat(classes))
    return compress(objects, map(eq, matches, repeat(wanted)))


def _owning(tensors: list[Any]) -> Iterator[Any]:
    """C++'s THPVariable has its flag `isBorrowed_` right after the header."""
    addresses = map(add, map(id, tensors), repeat(object.__basicsize__))
    return compress(tensors, map(not_, map(ctypes.c_bool.from_address, addresses)))
