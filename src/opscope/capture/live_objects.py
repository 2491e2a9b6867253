"""List the objects that the collector tracks, without harm to other threads.

A thread's `tuple(...)` raises SystemError if anything else refers to its unfinished result, as the
list from `gc.get_objects` does. Here that list is made, filtered and dropped within one call into
C, so no other thread runs while it exists.
"""

from __future__ import annotations

import gc
import itertools
import sys
from collections.abc import Sequence
from itertools import chain, compress, repeat, starmap, tee
from operator import eq
from typing import Any

# The buffers of the `tee` below are listed too, and they hold everything that passed through them.
_UNSAFE = (tuple, vars(itertools)["_tee"], vars(itertools)["_tee_dataobject"])


def instances(classes: tuple[type, ...]) -> list[Any]:
    """It goes by type: `isinstance` would ask lazy proxies for their class, and so wake them."""
    return _chosen([()], classes, wanted=True)


def tracked_objects(generations: Sequence[int] = ()) -> list[Any]:
    """While there are other threads, tuples are left out."""
    calls = [(number,) for number in generations] or [()]
    if len(sys._current_frames()) > 1:
        return _chosen(calls, _UNSAFE, wanted=False)
    return list(chain.from_iterable(starmap(gc.get_objects, calls)))


def _chosen(calls: list[Any], classes: tuple[type, ...], wanted: bool) -> list[Any]:
    objects, same = tee(chain.from_iterable(starmap(gc.get_objects, calls)))
    matches = map(issubclass, map(type, same), repeat(classes))
    # No variable may keep the last few objects once the call has returned.
    pending = [compress(objects, map(eq, matches, repeat(wanted)))]
    del objects, same, matches
    return list(pending.pop())
