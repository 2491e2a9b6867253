"""All that the libraries' globals lead to. There is too much for a Python loop over it."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from opscope.capture.holders import edges, roots
from opscope.capture.holders.walk import Walk

_BATCH = 512


class Heap:
    """It goes on from where `walk` ended, a level of references at a time."""

    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self.reached = set(walk.objects)
        self.complete = False
        level = list(walk.objects.values())
        modules = [m for m in list(sys.modules.values()) if issubclass(type(m), ModuleType)]
        spaces = [edges.module_dict(module) for module in modules]
        self.reached.update(map(id, spaces))
        for space in spaces:
            values = [] if roots.is_ours(space) else list(space.values())
            level += self._unreached(values)
        self._spaces = spaces
        self._levels = [level]
        while level:
            if walk.out_of_time():
                return
            level = [
                value
                for batch in _batches(level)
                if not walk.out_of_time()
                for value in self._unreached(gc.get_referents(*batch))
            ]
            self._levels.append(level)
        self.complete = not walk.out_of_time()

    def _unreached(self, values: list[Any]) -> list[Any]:
        values = list(filter(gc.is_tracked, values))
        by_address = dict(zip(map(id, values), values, strict=True))
        fresh = set(by_address).difference(self.reached)
        self.reached |= fresh
        return list(map(by_address.__getitem__, fresh))

    def lead_walk_to(self, is_wanted: Callable[[Any], bool]) -> list[Any]:
        """Give the walk the paths to the tensors that it lacks and wants. Returns those."""
        walk, kinds = self._walk, {id(cls) for cls in _subclasses(edges.TENSOR)}
        tensors: list[Any] = []
        orphans: dict[int, Any] = {}  # of the level below, whose parents are yet to be found
        for level in reversed(self._levels):
            parents = {}
            for batch in _batches(level):
                if not orphans or orphans.keys().isdisjoint(map(id, gc.get_referents(*batch))):
                    continue
                for parent in batch:
                    for key in orphans.keys() & map(id, gc.get_referents(parent)):
                        walk.objects[key], walk.parents[key] = orphans.pop(key), id(parent)
                        parents[id(parent)] = parent
            found = [v for v in level if id(type(v)) in kinds and id(v) not in walk.objects]
            found = list(filter(is_wanted, found))
            tensors += found
            parents.update(zip(map(id, found), found, strict=True))
            orphans = {key: value for key, value in parents.items() if key not in walk.objects}
        for space in self._spaces:
            if not orphans.keys().isdisjoint(map(id, list(space.values()))):
                for root, value in roots.global_variables(space):
                    if orphans.pop(id(value), None) is not None:
                        walk.objects[id(value)], walk.roots[id(value)] = value, root
        walk.objects |= orphans
        return [tensor for tensor in tensors if id(tensor) in walk.objects]


def _batches(level: list[Any]) -> Iterator[list[Any]]:
    return (level[start : start + _BATCH] for start in range(0, len(level), _BATCH))


def _subclasses(cls: type) -> Iterator[type]:
    yield cls
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield from _subclasses(subclass)
