"""A breadth-first walk through Python's objects and the autograd graph."""

from __future__ import annotations

import gc
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from opscope.capture.holders import objects
from opscope.capture.holders.autograd import Autograd
from opscope.capture.holders.objects import Kind
from opscope.capture.holders.roots import Root, Variables, is_users
from opscope.capture.tensors import sparse_parts

_LAST_NUMBER = 2**63  # AccumulateGrad's is above it
# Work is counted in references followed, and not in time, so that every run finds the same.
_OBJECT_WORK, _NODE_WORK = 4, 40


@dataclass
class Subgraph:
    """What was first reached through one head."""

    nodes: int = 0
    spent: int = 0  # nodes whose saved tensors backward has released
    saving: int = 0  # those that still have some, other than scalars
    oldest: int = _LAST_NUMBER
    newest: int = -1


class Walk:
    """It holds what it has seen, so that no address is reused, until it is dropped."""

    def __init__(
        self,
        types: tuple[type, ...],
        on_match: Callable[[Any], None],
        autograd: Autograd | None = None,
    ) -> None:
        """`on_match` is given each object of these types. Without `autograd`, it sees no graph."""
        self.autograd = autograd or Autograd(None)
        self.seen: dict[int, Any] = {}
        self.parents: dict[int, int] = {}
        self.roots: dict[int, Root] = {}
        self.heads: list[int] = []  # nodes that Python refers to, and that are yet to be climbed
        self.graphs: dict[int, Subgraph] = {}  # by head
        self.under: dict[int, int] = {}  # the head of each node, once it has been climbed
        self.namespaces: dict[int, dict[str, Any]] = {}  # the user's, met on the way
        self.views: dict[int, list[Any]] = {}  # NumPy's arrays, by their base
        self.types, self.on_match = types, on_match
        self.work = 0
        self.ran_out = False
        self._limit = 0
        self._matching: set[int] = set()  # classes
        self._kinds: dict[int, Kind] = {}

    def allow(self, work: int) -> None:
        self._limit = max(self._limit, self.work + work)

    def spend(self, work: int) -> bool:
        """Whether it may go on."""
        self.work += work
        self.ran_out |= self.work > self._limit
        return self.work <= self._limit

    def kind(self, value: Any) -> Kind:
        cls = type(value)
        if (kind := self._kinds.get(id(cls))) is None:
            kind = objects.kind_of(cls)
            if any(base is wanted for base in type.mro(cls) for wanted in self.types):
                self._matching.add(id(cls))
                kind = Kind.OBJECT if kind is Kind.LEAF else kind
            self._kinds[id(cls)] = kind
        return kind

    def has_graph(self, value: Any) -> bool:
        return self.kind(value) is Kind.TENSOR and self.autograd.has_graph(value)

    def start_from(self, variables: Variables) -> None:
        fresh = []
        for root, value in variables:
            if id(value) not in self.seen and self.kind(value) is not Kind.LEAF:
                self.seen[id(value)], self.roots[id(value)] = value, root
                fresh.append(value)
        # An optimizer is a short way to a parameter, but its model is the telling one.
        self.spread(value for value in fresh if not issubclass(type(value), Optimizer))
        self.spread(value for value in fresh if issubclass(type(value), Optimizer))

    def spread(self, starts: Iterable[Any]) -> None:
        """Visit all that these objects lead to, as far as the first node of any graph."""
        seen, parents, kinds = self.seen, self.parents, self._kinds
        pending, leaf = deque(starts), Kind.LEAF
        while pending:
            value = pending.popleft()
            kind = self.kind(value)
            if kind is Kind.NODE:
                self.heads.append(id(value))
            elif id(type(value)) in self._matching:
                self.on_match(value)
            parts = self.parts(value, kind)
            if not self.spend(_OBJECT_WORK + len(parts)):
                return
            for part in parts:
                key = id(part)
                if key not in seen and (kinds.get(id(type(part))) or self.kind(part)) != leaf:
                    seen[key], parents[key] = part, id(value)
                    pending.append(part)

    def take_whole(self, container: Any) -> None:
        """Visit the middle of a long container, which `spread` leaves out."""
        fresh = {id(v): v for v in gc.get_referents(container) if id(v) not in self.seen}
        if self.spend(len(fresh)):
            self.seen |= fresh
            self.parents |= dict.fromkeys(fresh, id(container))
            self.spread(item for item in fresh.values() if self.kind(item) is not Kind.LEAF)

    def parts(self, value: Any, kind: Kind) -> Sequence[Any]:
        if kind is Kind.CONTAINER:
            return objects.container_items(value)
        if kind is Kind.TENSOR:
            try:
                parts = self.autograd.tensor_parts(value)
                return *gc.get_referents(value), *sparse_parts(value), *parts
            except RuntimeError:
                return ()
        if kind is Kind.ARRAY:
            base = objects.array_field(value, "base")
            self.views.setdefault(id(base), []).append(value)
            return base, *gc.get_referents(value)
        if kind is Kind.FUNCTION:
            if is_users(value.__code__.co_filename):
                self.namespaces.setdefault(id(value.__globals__), value.__globals__)
            return objects.function_parts(value)
        if kind is Kind.MODULE:
            namespace = objects.module_dict(value)
            if is_users(namespace.get("__file__")):
                self.namespaces.setdefault(id(namespace), namespace)
            return ()
        if kind is Kind.CLASS and objects.class_file(value) is None:
            return ()
        return objects.frame_parts(value) if kind is Kind.FRAME else gc.get_referents(value)

    def climb(self, heads: list[int]) -> None:
        """Visit the graphs behind these heads together, so that each node goes to the nearest."""
        seen, parents, under = self.seen, self.parents, self.under
        pending = deque(head for head in heads if head not in under)
        for head in pending:
            under[head], self.graphs[head] = head, Subgraph()
        while pending and self.spend(_NODE_WORK):
            key = pending.popleft()
            before, saved, leaf, spent, number = self.autograd.node_parts(seen[key])
            graph = self.graphs[under[key]]
            if 0 <= number < _LAST_NUMBER:
                graph.nodes += 1
                graph.spent += spent
                graph.saving += not all(map(objects.is_scalar, saved))
                graph.oldest, graph.newest = min(graph.oldest, number), max(graph.newest, number)
            for node in before:
                if id(node) not in under:
                    seen[id(node)], under[id(node)] = node, under[key]
                    pending.append(id(node))
            # A custom Function's context has attributes too.
            kept = [*saved, *leaf, *gc.get_referents(seen[key])]
            kept = [v for v in kept if id(v) not in seen and self.kind(v) is not Kind.LEAF]
            if kept:
                for value in kept:
                    seen[id(value)], parents[id(value)] = value, key
                self.spread(kept)

    def holder_of(self, key: int) -> int | None:
        """The object before this one on its path. In a graph, that is the head."""
        head = self.under.get(key, key)
        return head if head != key else None if key in self.roots else self.parents.get(key)

    def tree(self, keys: Iterable[int]) -> dict[int | None, list[int]]:
        """The paths to these objects, as what each object on them holds. None holds the roots."""
        items, visited = defaultdict(list), set()
        pending = list(keys)
        for key in pending:
            if key not in visited:
                visited.add(key)
                items[holder := self.holder_of(key)].append(key)
                pending += [] if holder is None else [holder]
        return items

    def chain(self, key: int) -> list[Any]:
        """The objects from a root to this one. Of a graph, only its head and the last node."""
        keys = [key]
        visited = {key}
        while True:
            head = self.under.get(key, key)
            if head != key and head not in visited:
                key = head
            elif key in self.roots or key not in self.parents or self.parents[key] in visited:
                return [self.seen[key] for key in reversed(keys)]
            else:
                key = self.parents[key]
            keys.append(key)
            visited.add(key)
