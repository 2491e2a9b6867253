"""One search for what holds some blocks and any autograd graph, written up as `holder` notes."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from opscope.capture.engine import Block
from opscope.capture.holders import objects
from opscope.capture.holders.autograd import Autograd
from opscope.capture.holders.objects import TENSOR, Kind
from opscope.capture.holders.paths import Path
from opscope.capture.holders.search import Search
from opscope.capture.holders.source import Sources
from opscope.capture.holders.walk import Subgraph
from opscope.log.notes.holders import Graph, Holder, Sample

_SAMPLE = 8  # blocks of a site whose paths are put into words
_MIN_NODES = 3
_MAX_GRAPHS = 20_000  # that are put into words
_MAX_GRAPH_NOTES = 64  # of those that hold none of the blocks


class Target(NamedTuple):
    site: int
    blocks: list[Block]  # those to look for, oldest first
    spans_steps: bool = False
    serious: bool = False  # worth a walk through the whole heap
    ever_found: bool = False


@dataclass
class _Found:
    path: Path
    samples: list[Sample] = field(default_factory=list)
    graphs: list[Subgraph] = field(default_factory=list)


class Scan:
    def __init__(self, engine: Any, sources: Sources, targets: list[Target]) -> None:
        self._engine, self._sources, self._targets = engine, sources, targets
        self._serials = {block.serial for target in targets for block in target.blocks}
        self._tensors: dict[int, list[int]] = defaultdict(list)  # their addresses, by serial
        self.work = 0  # apart from a walk of the whole heap
        self.lost: list[Target] = []  # the serious ones that no name led to
        self.walked_heap = False
        self.ran_out = False

    def run(self, may_walk_heap: bool) -> list[Holder]:
        with (
            Autograd(self._engine) as autograd,
            Search(autograd, self._sources, (TENSOR,), self._on_tensor) as search,
        ):
            self._walk = search.walk
            search.walk_users_names()
            if search.in_comprehension and self._missing():
                search.walk_comprehension()
            if self._missing():
                search.walk_other_frames()
            self.work = self._walk.work
            # What a node written in C++ saves cannot be seen, so a graph accounts for the rest.
            if not any(map(self._is_saved, self._targets)):
                self.lost = [t for t in self._missing() if t.serious]
            if may_walk_heap and any(_may_be_in_heap(search, target) for target in self.lost):
                self.walked_heap = True
                search.walk_heap(lambda t: bool(self._serial(t)), lambda: bool(self._missing()))
            self.ran_out = self._walk.ran_out and bool(self._missing())
            return self._notes(search)

    def _serial(self, tensor: Any) -> int:
        block = self._engine.block_of(tensor) if self._serials else None
        return block[0] if block and block[0] in self._serials else 0

    def _on_tensor(self, tensor: Any) -> None:
        if serial := self._serial(tensor):
            self._tensors[serial].append(id(tensor))

    def _missing(self) -> list[Target]:
        return [target for target in self._targets if not self._found(target)]

    def _found(self, target: Target) -> list[Block]:
        """Nothing if only a few or only the newer ones were: running code holds those by chance."""
        found = [block for block in target.blocks if block.serial in self._tensors]
        most = 2 * len(found) > len(target.blocks)
        oldest = len(found) > _SAMPLE and found[0] in target.blocks[: len(target.blocks) // 8 + 1]
        return found if most or oldest else []

    def _is_saved(self, target: Target) -> bool:
        walk, found = self._walk, self._found(target)
        return bool(found) and walk.parents.get(self._tensors[found[0].serial][0]) in walk.under

    def _notes(self, search: Search) -> list[Holder]:
        by_path: dict[str, _Found] = {}

        def found_at(key: int) -> _Found:
            path = search.path(key)
            return by_path.setdefault(path.text, _Found(path))

        samples = []
        for target in self._targets:
            if found := self._found(target):
                blocks = found[:: max(len(found) // _SAMPLE, 1)]
                keys = [self._tensors[block.serial][0] for block in blocks]
                search.compare(keys)
                samples.append((target.site, blocks, keys))
        for site, blocks, keys in samples:
            each = [found_at(key).path.text for key in keys]
            usual = Counter(each).most_common(1)[0][0]
            held = [block for block, text in zip(blocks, each, strict=True) if text == usual]
            serials, viewed = [block.serial for block in held], list(map(self._viewed, held))
            by_path[usual].samples.append(Sample(site, serials, viewed))
            by_path[usual].path.in_array |= any(map(self._is_in_array, serials))
        for head, graph in list(self._walk.graphs.items())[:_MAX_GRAPHS]:
            if graph.nodes:
                entry = found_at(head)
                entry.path.in_graph = True
                entry.graphs.append(graph)

        def nodes(found: _Found) -> int:
            return sum(graph.nodes for graph in found.graphs)

        chosen = [found for found in by_path.values() if found.samples]
        graphs = [f for f in by_path.values() if not f.samples and nodes(f) >= _MIN_NODES]
        chosen += sorted(graphs, key=nodes, reverse=True)[:_MAX_GRAPH_NOTES]
        return [
            replace(search.note(found.path), piles=found.samples, graph=self._join(found.graphs))
            for found in chosen
        ]

    def _join(self, graphs: list[Subgraph]) -> Graph | None:
        if not graphs:
            return None
        return Graph(
            nodes=sum(graph.nodes for graph in graphs),
            spent=sum(graph.spent for graph in graphs),
            saving=sum(graph.saving for graph in graphs),
            oldest=min(graph.oldest for graph in graphs),
            site=self._engine.node_site(max(graph.newest for graph in graphs)),
        )

    def _is_base(self, tensor: int) -> bool:
        walk = self._walk
        return walk.kind(walk.seen.get(walk.parents.get(tensor, 0))) is Kind.ARRAY

    def _is_in_array(self, serial: int) -> bool:
        return any(map(self._is_base, self._tensors[serial]))

    def _viewed(self, block: Block) -> int:
        """How many of the block's bytes the tensors and arrays that were found can reach."""
        total = 0
        for key in self._tensors[block.serial]:
            view = self._walk.seen[key]
            if self._is_base(key):
                total += self._array_bytes(key)
            else:
                total += TENSOR.numel(view) * TENSOR.element_size(view)
        return min(total, block.size)

    def _array_bytes(self, tensor: int) -> int:
        """NumPy's views are small, while the array or tensor behind them is whole."""
        walk = self._walk
        arrays = [value for value in walk.chain(tensor) if walk.kind(value) is Kind.ARRAY]
        bases = {tensor, *map(id, arrays[1:])}
        views = [view for base in bases for view in walk.views.get(base, ())]
        return sum(objects.array_field(view, "nbytes") for view in views if id(view) not in bases)


def _may_be_in_heap(search: Search, target: Target) -> bool:
    """A comprehension's result is out of sight once it is old, and a generator's consumer's too."""
    if target.spans_steps or not search.in_comprehension:
        return True
    return not (target.ever_found or search.in_generator)
