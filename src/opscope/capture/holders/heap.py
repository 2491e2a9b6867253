"""Objects that none of the user's names leads to: the libraries' own, and cycles of garbage."""

from __future__ import annotations

import gc
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import compress
from types import ModuleType
from typing import Any

from opscope.capture.holders import objects, roots
from opscope.capture.holders.objects import Kind
from opscope.capture.holders.walk import Walk

_BATCH = 512
_GARBAGE_WORK = 20  # for one object, in the walk's units


class Heap:
    """All that the libraries' globals lead to, beyond where `walk` ended.

    There is too much for a Python loop over it, so it is taken a level of references at a time.
    """

    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self._classes = {id(cls) for base in walk.types for cls in _subclasses(base)}
        # The collector does not track an array, nor a dict or tuple that holds only such objects.
        untracked = any(not issubclass(base, objects.TENSOR) for base in walk.types)
        self._followed = self._classes | {id(dict), id(tuple)} if untracked else set()
        self.reached = set(walk.seen)
        level = list(walk.seen.values())
        modules = [m for m in list(sys.modules.values()) if issubclass(type(m), ModuleType)]
        self._spaces = [objects.module_dict(module) for module in modules]
        self.reached.update(map(id, self._spaces))
        for space in self._spaces:
            level += self._unreached([] if roots.is_ours(space) else list(space.values()))
        self._levels = []
        while level:
            self._levels.append(level)
            referents = (gc.get_referents(*batch) for batch in _batches(level))
            level = [v for vs in referents if walk.spend(len(vs)) for v in self._unreached(vs)]
        self.complete = walk.spend(0)

    def _unreached(self, values: list[Any]) -> list[Any]:
        kept = list(filter(gc.is_tracked, values))
        if self._followed:
            kept += compress(values, map(self._followed.__contains__, map(id, map(type, values))))
        # In order of discovery, which is the same in every run, as that of addresses is not.
        by_address = dict(zip(map(id, kept), kept, strict=True))
        fresh = set(by_address).difference(self.reached)
        self.reached |= fresh
        return list(compress(by_address.values(), map(fresh.__contains__, by_address)))

    def lead_walk_to(self, is_wanted: Callable[[Any], bool]) -> list[Any]:
        """Give the walk the paths to the objects that it lacks and wants. Returns those."""
        walk = self._walk
        wanted: list[Any] = []
        orphans: dict[int, Any] = {}  # of the level below, whose parents are yet to be found
        for level in reversed(self._levels):
            parents = {}
            for batch in _batches(level):
                if not orphans or orphans.keys().isdisjoint(map(id, gc.get_referents(*batch))):
                    continue
                for parent in batch:
                    for key in orphans.keys() & map(id, gc.get_referents(parent)):
                        walk.seen[key], walk.parents[key] = orphans.pop(key), id(parent)
                        parents[id(parent)] = parent
            found = [v for v in level if id(type(v)) in self._classes and id(v) not in walk.seen]
            found = list(filter(is_wanted, found))
            wanted += found
            parents.update(zip(map(id, found), found, strict=True))
            orphans = {key: value for key, value in parents.items() if key not in walk.seen}
        for space in self._spaces:
            if not orphans.keys().isdisjoint(map(id, list(space.values()))):
                for root, value in roots.global_variables(space):
                    if orphans.pop(id(value), None) is not None:
                        walk.seen[id(value)], walk.roots[id(value)] = value, root
        walk.seen |= orphans
        return [value for value in wanted if id(value) in walk.seen]

    def cycles(self, everything: list[Any], is_wanted: Callable[[Any], bool]) -> list[list[Any]]:
        """Those that keep wanted objects alive, each in the order of its references."""
        garbage = {id(value): value for value in everything if id(value) not in self.reached}
        holders, wanted = self._references(garbage, is_wanted)
        _keep_only_what_cycles_hold(holders)
        found, visited = [], set[int]()
        for key in wanted:
            # Going from holder to holder must end in a cycle, which may be a known one.
            path = set()
            while key in holders and key not in visited:
                visited.add(key)
                path.add(key)
                key = next(iter(holders[key]))
            if key in path and self._walk.spend(0):
                cycle = self._shortest_cycle(holders, key)
                visited.update(cycle)
                found.append(self._from_best_entry([garbage[key] for key in cycle]))
        return found

    def _references(
        self, garbage: dict[int, Any], is_wanted: Callable[[Any], bool]
    ) -> tuple[dict[int, dict[int, None]], list[int]]:
        """What refers to each object, and the wanted ones. It adds autograd's to `garbage`."""
        walk = self._walk
        holders: dict[int, dict[int, None]] = defaultdict(dict)
        wanted, pending, from_before = [], list(garbage.values()), set(garbage)
        while pending and walk.spend(_GARBAGE_WORK):
            value = pending.pop()
            kind = walk.kind(value)
            parts = list(walk.parts(value, kind))
            if kind is Kind.NODE:
                node = walk.autograd.node_parts(value)
                parts += node.before + node.leaf
                for item in node.saved:
                    if id(item) in from_before:
                        parts.append(item)
                    elif id(type(item)) in self._classes and is_wanted(item):
                        # A saved output points back at its node only when it is unpacked.
                        holders[id(item)][id(value)] = None
                        garbage[id(item)] = item
                        wanted.append(id(item))
            elif id(type(value)) in self._classes and is_wanted(value):
                wanted.append(id(value))
            for part in parts:
                if id(part) not in self.reached and walk.kind(part) is not Kind.LEAF:
                    holders[id(part)][id(value)] = None
                    if id(part) not in garbage:
                        garbage[id(part)] = part
                        pending.append(part)
        return dict(holders), wanted

    def _shortest_cycle(self, holders: dict[int, dict[int, None]], start: int) -> list[int]:
        holds, pending = {start: start}, deque([start])
        while start not in holders[key := pending.popleft()]:
            fresh = [holder for holder in holders[key] if holder not in holds]
            holds.update(dict.fromkeys(fresh, key))
            pending += fresh
        self._walk.spend(len(holds))
        cycle = [start]
        while key != start:
            cycle.append(key)
            key = holds[key]
        return cycle

    def _from_best_entry(self, cycle: list[Any]) -> list[Any]:
        """Begin at an object whose name means something to the user."""
        ranks = {Kind.FRAME: 1, Kind.FUNCTION: 1, Kind.TENSOR: 2, Kind.NODE: 4, Kind.CONTAINER: 5}

        def obscurity(index: int) -> tuple[int, str, bool]:
            value = cycle[index]
            kind, cls = self._walk.kind(value), type(value)
            rank = 0 if objects.class_file(cls) is not None else ranks.get(kind, 3)
            return rank, objects.class_name(cls), self._walk.has_graph(value)

        entry = min(range(len(cycle)), key=obscurity)
        return cycle[entry:] + cycle[:entry]


def unnamed_containers(young: list[Any]) -> list[Any]:
    """The young lists and dicts that no other young object refers to."""
    referred = set(map(id, gc.get_referents(*young)))
    return [item for item in young if type(item) in (list, dict) and id(item) not in referred]


def _keep_only_what_cycles_hold(holders: dict[int, dict[int, None]]) -> None:
    """Remove what nothing holds, and so on, as reference counting would."""
    holds = defaultdict(list)
    for key, others in holders.items():
        for holder in others:
            holds[holder].append(key)
    unheld = [key for key in holds if key not in holders]
    while unheld:
        holder = unheld.pop()
        for key in holds.get(holder, ()):
            del holders[key][holder]
            if not holders[key]:
                del holders[key]
                unheld.append(key)


def _batches(level: list[Any]) -> Iterator[list[Any]]:
    return (level[start : start + _BATCH] for start in range(0, len(level), _BATCH))


def _subclasses(cls: type) -> Iterator[type]:
    yield cls
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield from _subclasses(subclass)
