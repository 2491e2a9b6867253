"""List the objects that the collector tracks, without harm to other threads.

A thread's `tuple(...)` raises SystemError if anything else refers to its unfinished result, as the
list from `gc.get_objects` does. Here that list is filled, filtered and emptied within a single
bytecode, so no other thread runs meanwhile.
"""

from __future__ import annotations

import gc
import sys
from itertools import chain, compress, repeat, starmap
from operator import eq
from typing import Any


def instances(classes: tuple[type, ...]) -> list[Any]:
    """It goes by type: `isinstance` would ask lazy proxies for their class, and so wake them."""
    return _chosen(None, classes, wanted=True)


def tracked_objects(generations: tuple[int, ...] = ()) -> list[Any]:
    """While there are other threads, tuples are left out."""
    if not generations:
        return _tracked(None)
    first, *others = generations
    # Each list is made after those that it holds, so that none is in a cycle.
    return _tracked(first) + (tracked_objects(tuple(others)) if others else [])


def _tracked(generation: int | None) -> list[Any]:
    if len(sys._current_frames()) == 1:
        return gc.get_objects(generation)
    return _chosen(generation, (tuple,), wanted=False)


def _chosen(generation: int | None, classes: tuple[type, ...], wanted: bool) -> list[Any]:
    objects: list[Any] = []
    matches = map(issubclass, map(type, objects), repeat(classes))
    chosen = compress(objects, map(eq, matches, repeat(wanted)))
    fill = map(objects.extend, map(gc.get_objects, [generation]))
    found: Any
    _, found, _ = chain(fill, map(list, [chosen]), starmap(objects.clear, [()]))
    return found
