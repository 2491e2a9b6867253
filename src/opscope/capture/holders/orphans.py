"""Objects that no name leads to: a comprehension's result, or a cycle of garbage."""

from __future__ import annotations

import gc
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from opscope.capture.holders import edges
from opscope.capture.holders.edges import Kind
from opscope.capture.holders.nodes import node_parts
from opscope.capture.holders.walk import Walk


def unnamed_containers(young: list[Any]) -> list[Any]:
    """The young lists and dicts that no other young object refers to."""
    referred = set(map(id, gc.get_referents(*young)))
    return [item for item in young if type(item) in (list, dict) and id(item) not in referred]


def cycles(
    walk: Walk, garbage: list[Any], reached: set[int], is_wanted: Callable[[Any], bool]
) -> list[list[Any]]:
    """Those that lead to wanted tensors, among the objects that no name reaches."""
    objects = {id(item): item for item in garbage}
    holders: dict[int, list[int]] = defaultdict(list)
    wanted, pending = [], list(objects.values())
    while pending and (len(pending) % 512 or not walk.out_of_time()):
        value = pending.pop()
        kind = walk.kind(value)
        parts = list(walk.parts(value, kind))
        if kind is Kind.NODE:
            before, saved, _, _ = node_parts(value)
            parts += before
            # A saved output points back at its node only when unpacked: that is no cycle.
            for item in saved:
                if walk.kind(item) is Kind.TENSOR and is_wanted(item):
                    holders[id(item)].append(id(value))
                    objects[id(item)] = item
                    wanted.append(id(item))
        elif kind is Kind.TENSOR and is_wanted(value):
            wanted.append(id(value))
        for part in parts:
            if id(part) not in reached and walk.kind(part) is not Kind.LEAF:
                holders[id(part)].append(id(value))
                if id(part) not in objects:
                    objects[id(part)] = part
                    pending.append(part)
    found, explained = [], set[int]()
    for key in wanted:
        if walk.out_of_time():
            break
        for ancestor in _ancestors(holders, key):
            if ancestor in explained:
                break
            if cycle := _cycle_through(holders, ancestor):
                explained.update(cycle)
                found.append(_from_best_entry(walk, [objects[key] for key in cycle]))
                break
    return found


def _ancestors(holders: dict[int, list[int]], start: int, limit: int = 400) -> dict[int, int]:
    """The nearest first, each with the object that it holds on the way to `start`."""
    holds, pending = {start: start}, deque([start])
    while pending and len(holds) < limit:
        key = pending.popleft()
        for holder in holders.get(key, ()):
            if holder not in holds:
                holds[holder] = key
                pending.append(holder)
    return holds


def _cycle_through(holders: dict[int, list[int]], start: int) -> list[int]:
    """The shortest, in the order of its references."""
    holds = _ancestors(holders, start)
    key = next((key for key in holds if start in holders.get(key, ())), None)
    if key is None:
        return []
    cycle = [start]
    while key != start:
        cycle.append(key)
        key = holds[key]
    return cycle


def _from_best_entry(walk: Walk, cycle: list[Any]) -> list[Any]:
    """Begin at an object whose name means something to the user."""

    def obscurity(index: int) -> tuple[int, str]:
        value = cycle[index]
        kind, name = walk.kind(value), edges.class_name(type(value))
        if kind is Kind.NODE or edges.class_file(type(value)) is not None:
            return 0, name
        return (1 if kind in (Kind.FRAME, Kind.FUNCTION) else 2 + (kind is Kind.CONTAINER)), name

    entry = min(range(len(cycle)), key=obscurity)
    return cycle[entry:] + cycle[:entry]
