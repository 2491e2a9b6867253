"""One look at the program's objects, for what holds some blocks and any autograd graph."""

from __future__ import annotations

import gc
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from opscope.capture.engine import Block
from opscope.capture.holders import edges, orphans, roots
from opscope.capture.holders.edges import TENSOR, Kind
from opscope.capture.holders.edits import source_evidence
from opscope.capture.holders.heap import Heap
from opscope.capture.holders.paths import Describer, Link, Path
from opscope.capture.holders.roots import Root
from opscope.capture.holders.source import Sources
from opscope.capture.holders.walk import Graph, Walk

SECONDS, DEEP_SECONDS = 0.5, 3.0  # of CPU
_SAMPLE = 8  # blocks of a site whose paths are put into words
_MIN_NODES = 3
_MAX_NOTES = 64
_MAX_FILES = 12
_UNNAMED = "(a comprehension's result)"


class Target(NamedTuple):
    site: int
    blocks: list[Block]  # those to look for
    live: int
    spans_steps: bool
    serious: bool  # worth a walk through the whole heap


@dataclass
class _Holder:
    root: Root
    path: Path
    piles: list[dict[str, Any]] = field(default_factory=list)
    graphs: list[Graph] = field(default_factory=list)


class Scan:
    def __init__(self, engine: Any, sources: Sources, targets: list[Target]) -> None:
        self._engine, self._sources, self._targets = engine, sources, targets
        self._serials = {block.serial for target in targets for block in target.blocks}
        self._tensors: dict[int, list[int]] = defaultdict(list)  # their addresses, by serial
        self._cycles: dict[int, list[Any]] = {}  # by their first object
        self.went_deep = False

    def run(self, may_go_deep: bool) -> list[dict[str, Any]]:
        self._walk = Walk(self._on_tensor, SECONDS)
        try:
            self._search(may_go_deep)
            return self._notes()
        finally:
            self._walk.objects.clear()  # it is in cycles with itself and with this object
            vars(self._walk).clear()
            self._cycles.clear()

    def _serial(self, tensor: Any) -> int:
        block = self._engine.block_of(tensor) if self._serials else None
        return block[0] if block and block[0] in self._serials else 0

    def _on_tensor(self, tensor: Any) -> None:
        if serial := self._serial(tensor):
            self._tensors[serial].append(id(tensor))

    def _missing(self) -> list[Target]:
        return [target for target in self._targets if not self._found(target)]

    def _found(self, target: Target) -> list[Block]:
        """Nothing if only a few were, as those are held by chance."""
        found = [block for block in target.blocks if block.serial in self._tensors]
        return found if len(found) > min(len(target.blocks) / 2, _SAMPLE) else []

    def _search(self, may_go_deep: bool) -> None:
        walk, stacks = self._walk, roots.running_frames()
        frames = [frame for stack in stacks for frame in reversed(stack)]
        gathering = any(map(roots.is_gathering, stacks[0]))
        young = gc.get_objects(0) + gc.get_objects(1) if gathering else []
        users = [frame for frame in frames if roots.is_users(frame.f_code.co_filename)]
        self._files = [frame.f_code.co_filename for frame in reversed(users)]
        spaces = {id(f.f_globals): (f.f_globals, f.f_code.co_filename) for f in reversed(users)}
        if (main := sys.modules.get("__main__")) and not users:  # the program has ended
            spaces[id(vars(main))] = vars(main), getattr(main.__loader__, "path", "")
        variables = [found for stack in stacks for found in roots.frame_variables(stack)]

        # The outermost name comes first: it is the one that lasts.
        for namespace, file in reversed(spaces.values()):
            walk.start_from(roots.global_variables(namespace, file))
        for is_users, names in variables:
            walk.start_from(names if is_users else [])
        done = set(spaces)
        while fresh := [space for key, space in walk.namespaces.items() if key not in done]:
            done.update(walk.namespaces)
            for namespace in fresh:
                walk.start_from(roots.global_variables(namespace))
        self._climb()
        if gathering and self._missing():
            root = self._gathered(users)
            self._start_from([(root, item) for item in orphans.unnamed_containers(young)])
        if self._missing():
            self._start_from([pair for _, names in variables for pair in names])

        # What a node written in C++ saves cannot be seen, so a graph excuses what is missing.
        lost = [t for t in self._missing() if t.serious and (t.spans_steps or not gathering)]
        if lost and may_go_deep and not any(map(self._is_saved, self._targets)):
            self._go_deep()

    def _is_saved(self, target: Target) -> bool:
        walk, found = self._walk, self._found(target)
        return bool(found) and walk.parents.get(self._tensors[found[0].serial][0]) in walk.under

    def _gathered(self, frames: list[FrameType]) -> Root:
        """The name that a comprehension's result is about to be given."""
        for frame in reversed(frames):
            file = frame.f_code.co_filename
            for store in self._sources[file].stores:
                if store.how == "gather" and store.line <= frame.f_lineno <= store.last_line:
                    return Root(store.names[-1], file, store.function)
        return Root(_UNNAMED)

    def _start_from(self, variables: roots.Variables) -> None:
        self._walk.start_from(variables)
        self._climb()

    def _climb(self) -> None:
        """Many variables lead to one graph. Those that outlast an iteration take it first."""
        walk = self._walk
        while heads := [head for head in walk.heads if head not in walk.under]:
            walk.heads = []
            walk.climb([head for head in heads if not self._is_transient(walk.chain(head))])
            walk.climb(heads)

    def _is_transient(self, chain: list[Any]) -> bool:
        root = self._walk.roots.get(id(chain[0]))
        if not root or not roots.is_users(root.file):
            return False
        carried = self._sources[root.file].carried.get((root.function, root.name))
        return len(chain) <= 2 and bool(root.function) if carried is None else not carried

    def _go_deep(self) -> None:
        """Look among the libraries' objects, and then among those that nothing leads to."""
        walk, self.went_deep = self._walk, True
        walk.allow(DEEP_SECONDS)
        everything = gc.get_objects()
        heap = Heap(walk)
        walk.spread(heap.lead_walk_to(lambda t: self._is_target(t) or edges.has_graph(t)))
        self._climb()
        if not self._missing() or not heap.complete:
            return
        own = (walk, self, vars(walk), vars(self), *vars(walk).values(), *vars(self).values())
        heap.reached.update(map(id, own), walk.objects)
        garbage = [item for item in everything if id(item) not in heap.reached]
        for cycle in orphans.cycles(walk, garbage, heap.reached, self._is_target):
            self._cycles.setdefault(id(cycle[0]), cycle)
        self._start_from([(Root("cycle"), cycle[0]) for cycle in self._cycles.values()])

    def _is_target(self, tensor: Any) -> bool:
        return bool(self._serial(tensor))

    def _notes(self) -> list[dict[str, Any]]:
        walk = self._walk
        walk.allow(SECONDS)
        describer = Describer(walk)
        holders: dict[str, _Holder] = {}

        def holder_of(key: int) -> _Holder:
            chain = walk.chain(key)
            root = walk.roots.get(id(chain[0]), Root("?"))
            path = self._describe(describer, root, chain)
            return holders.setdefault(path.text, _Holder(root, path))

        for target in self._targets:
            found = self._found(target)
            sample = found[:: max(len(found) // _SAMPLE, 1)]
            if not sample or walk.out_of_time():
                continue
            each = [holder_of(self._tensors[block.serial][0]) for block in sample]
            usual = Counter(map(id, each)).most_common(1)[0][0]
            blocks = [block for block, one in zip(sample, each, strict=True) if id(one) == usual]
            next(one for one in each if id(one) == usual).piles.append(self._pile(target, blocks))
        for head, graph in walk.graphs.items():
            if graph.nodes and not walk.out_of_time():
                holder = holder_of(head)
                holder.path.in_graph = True
                holder.graphs.append(graph)
        notes = [note for note in map(self._note, list(holders.values())) if note]
        return notes[:_MAX_NOTES]

    def _pile(self, target: Target, blocks: list[Block]) -> dict[str, Any]:
        return {
            "site": target.site,
            "live": target.live,
            "serials": [block.serial for block in blocks],
            "viewed": [self._viewed(block) for block in blocks],
        }

    def _describe(self, describer: Describer, root: Root, chain: list[Any]) -> Path:
        cycle = self._cycles.get(id(chain[0]))
        if not cycle:
            return describer.describe(Link(root.prefix + root.name, root.name), chain)
        start = Link(_title(cycle[0]))
        path = describer.describe(start, [*cycle, cycle[0]])
        onward = describer.describe(start, chain)
        path.links = [Link("cycle ("), *path.links, Link(f" -> {start.text})")]
        path.links.append(Link(f" -> {onward.text.removeprefix('frame -> ')}"))
        path.via, path.in_graph, path.bounded = "cycle", False, False
        return path

    def _viewed(self, block: Block) -> int:
        """How many of the block's bytes the tensors and arrays that were found can reach."""
        walk, total = self._walk, 0
        for key in self._tensors.get(block.serial, ()):
            view = walk.objects[key]
            parent = walk.objects.get(walk.parents.get(key, 0))
            if walk.kind(parent) is Kind.ARRAY:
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
        return sum(edges.array_field(view, "nbytes") for view in views if id(view) not in bases)

    def _note(self, holder: _Holder) -> dict[str, Any] | None:
        root, path, graphs = holder.root, holder.path, holder.graphs
        nodes = sum(graph.nodes for graph in graphs)
        if not holder.piles and nodes < _MIN_NODES:
            return None
        code = path.function.co_filename if path.function else ""
        files = filter(roots.is_users, dict.fromkeys([code, *path.files, root.file, *self._files]))
        sources = {file: self._sources[file] for file in list(files)[:_MAX_FILES]}
        named = roots.is_users(root.file) and len(path.links) <= 2
        carried = sources[root.file].carried if root.file in sources else {}
        note = {
            "path": path.text,
            "function": root.function,
            "via": path.via,
            "in_graph": path.in_graph,
            "in_array": path.in_array,
            "transient": named and not carried.get((root.function, root.name), not root.function),
            "piles": holder.piles,
            **source_evidence(path, root, sources),
        }
        note["read"] |= root.name == _UNNAMED
        if graphs:
            note["graph"] = {
                "nodes": nodes,
                "spent": sum(graph.spent for graph in graphs),
                "saving": sum(graph.saving for graph in graphs),
                "oldest": min(graph.oldest for graph in graphs),
                "site": self._engine.node_site(max(graph.newest for graph in graphs)),
            }
        return note


def _title(value: Any) -> str:
    return value.__name__ if type(value) is FunctionType else edges.class_name(type(value))
