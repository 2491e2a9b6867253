"""List the objects that the collector tracks, without harm to other threads.

A thread's `tuple(...)` raises SystemError if anything else refers to its unfinished result, as the
list from `gc.get_objects` does. Here that list is made, filtered and dropped within one call into
C, so no other thread runs while it exists.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Sequence
from itertools import chain, compress, repeat, starmap, tee
from operator import is_not
from typing import Any


def instances(classes: tuple[type, ...]) -> list[Any]:
    """It goes by type: `isinstance` would ask lazy proxies for their class, and so wake them."""
    return _chosen([()], issubclass, classes)


def tracked_objects(generations: Sequence[int] = ()) -> list[Any]:
    """While there are other threads, tuples are left out."""
    calls = [(number,) for number in generations] or [()]
    if len(sys._current_frames()) > 1:
        return _chosen(calls, is_not, tuple)
    return list(chain.from_iterable(starmap(gc.get_objects, calls)))


def _chosen(calls: list[Any], test: Callable[[type, Any], bool], argument: Any) -> list[Any]:
    # These are popped, since a variable would keep the last few objects for a moment longer.
    copies = list(tee(chain.from_iterable(starmap(gc.get_objects, calls))))
    return list(compress(copies.pop(), map(test, map(type, copies.pop()), repeat(argument))))
