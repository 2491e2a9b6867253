"""A breadth-first walk through Python's objects and the autograd graph."""

from __future__ import annotations

import gc
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from opscope.capture.holders import edges
from opscope.capture.holders.edges import Kind
from opscope.capture.holders.nodes import node_parts
from opscope.capture.holders.roots import Root, Variables, is_users

_LAST_NUMBER = 2**63  # AccumulateGrad's is above it


@dataclass
class Graph:
    """What was first reached through one head."""

    nodes: int = 0
    spent: int = 0  # nodes whose saved tensors backward has released
    saving: int = 0  # those that still have some, other than scalars
    oldest: int = _LAST_NUMBER
    newest: int = -1


class Walk:
    """It holds what it has seen, so that no address is reused, until it is dropped."""

    def __init__(self, on_tensor: Callable[[Any], None], seconds: float) -> None:
        self.objects: dict[int, Any] = {}
        self.parents: dict[int, int] = {}
        self.roots: dict[int, Root] = {}
        self.heads: list[int] = []  # nodes that Python refers to, and that are yet to be climbed
        self.graphs: dict[int, Graph] = {}  # by head
        self.under: dict[int, int] = {}  # the head of each node, once it has been climbed
        self.namespaces: dict[int, dict[str, Any]] = {}  # the user's, met on the way
        self.views: dict[int, list[Any]] = {}  # NumPy's arrays, by their base
        self._on_tensor = on_tensor
        self._kinds: dict[int, Kind] = {}
        self.allow(seconds)

    def allow(self, seconds: float) -> None:
        self._deadline = time.thread_time() + seconds

    def out_of_time(self) -> bool:
        return time.thread_time() > self._deadline

    def kind(self, value: Any) -> Kind:
        if (kind := self._kinds.get(id(type(value)))) is None:
            kind = self._kinds[id(type(value))] = edges.kind_of(type(value))
        return kind

    def start_from(self, variables: Variables) -> None:
        fresh = []
        for root, value in variables:
            if id(value) not in self.objects and self.kind(value) is not Kind.LEAF:
                self.objects[id(value)], self.roots[id(value)] = value, root
                fresh.append(value)
        # An optimizer is a short way to a parameter, but its model is the telling one.
        self.spread(value for value in fresh if not issubclass(type(value), Optimizer))
        self.spread(value for value in fresh if issubclass(type(value), Optimizer))

    def spread(self, starts: Iterable[Any]) -> None:
        """Visit all that these objects lead to, as far as the first node of any graph."""
        objects, parents, kinds = self.objects, self.parents, self._kinds
        pending, leaf, visited = deque(starts), Kind.LEAF, 0
        while pending:
            visited += 1
            if not visited % 512 and self.out_of_time():
                return
            value = pending.popleft()
            kind = self.kind(value)
            if kind is Kind.NODE:
                self.heads.append(id(value))
            elif kind is Kind.TENSOR:
                self._on_tensor(value)
            for part in self.parts(value, kind):
                key = id(part)
                if key not in objects and (kinds.get(id(type(part))) or self.kind(part)) != leaf:
                    objects[key], parents[key] = part, id(value)
                    pending.append(part)

    def parts(self, value: Any, kind: Kind) -> Iterable[Any]:
        if kind is Kind.CONTAINER:
            return edges.container_items(value)
        if kind is Kind.TENSOR:
            try:
                return edges.tensor_parts(value)
            except RuntimeError:
                return ()
        if kind is Kind.ARRAY:
            base = edges.array_field(value, "base")
            self.views.setdefault(id(base), []).append(value)
            return base, *gc.get_referents(value)
        if kind is Kind.FUNCTION:
            if is_users(value.__code__.co_filename):
                self.namespaces.setdefault(id(value.__globals__), value.__globals__)
            return edges.function_parts(value)
        if kind is Kind.MODULE:
            namespace = edges.module_dict(value)
            if is_users(namespace.get("__file__")):
                self.namespaces.setdefault(id(namespace), namespace)
            return ()
        if kind is Kind.CLASS and edges.class_file(value) is None:
            return ()
        return edges.frame_parts(value) if kind is Kind.FRAME else gc.get_referents(value)

    def climb(self, heads: list[int]) -> None:
        """Visit the graphs behind these heads together, so that each node goes to the nearest."""
        objects, parents, under = self.objects, self.parents, self.under
        pending = deque(head for head in heads if head not in under)
        for head in pending:
            under[head], self.graphs[head] = head, Graph()
        visited = 0
        while pending:
            visited += 1
            if not visited % 128 and self.out_of_time():
                return
            key = pending.popleft()
            before, saved, spent, number = node_parts(objects[key])
            graph = self.graphs[under[key]]
            if 0 <= number < _LAST_NUMBER:
                graph.nodes += 1
                graph.spent += spent
                graph.saving += not all(map(edges.is_scalar, saved))
                graph.oldest, graph.newest = min(graph.oldest, number), max(graph.newest, number)
            for node in before:
                if id(node) not in under:
                    objects[id(node)], under[id(node)] = node, under[key]
                    pending.append(id(node))
            # A custom Function's context has attributes too.
            kept = [*saved, *gc.get_referents(objects[key])]
            kept = [v for v in kept if id(v) not in objects and self.kind(v) is not Kind.LEAF]
            if kept:
                for value in kept:
                    objects[id(value)], parents[id(value)] = value, key
                self.spread(kept)

    def chain(self, key: int) -> list[Any]:
        """The objects from a root to this one. Of a graph, only its head and the last node."""
        keys = [key]
        seen = {key}
        while True:
            head = self.under.get(key, key)
            if head != key and head not in seen:
                key = head
            elif key in self.roots or key not in self.parents or self.parents[key] in seen:
                return [self.objects[key] for key in reversed(keys)]
            else:
                key = self.parents[key]
            keys.append(key)
            seen.add(key)
