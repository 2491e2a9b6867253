"""List the objects that the collector tracks, without harm to other threads.

A thread's `tuple(...)` raises SystemError if anything else refers to its unfinished result, as the
list from `gc.get_objects` does. Here that list is made, filtered and dropped within one call into
C, so no other thread runs while it exists.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from itertools import chain, compress, repeat, starmap, tee
from operator import is_not
from typing import Any


def instances(classes: tuple[type, ...]) -> list[Any]:
    """It goes by type: `isinstance` would ask lazy proxies for their class, and so wake them."""
    return _chosen([()], issubclass, classes)


def all_but_tuples(generations: Sequence[int] = ()) -> list[Any]:
    return _chosen([(number,) for number in generations] or [()], is_not, tuple)


def _chosen(calls: list[Any], test: Callable[[type, Any], bool], argument: Any) -> list[Any]:
    objects, same = tee(chain.from_iterable(starmap(gc.get_objects, calls)))
    return list(compress(objects, map(test, map(type, same), repeat(argument))))
