"""Decide when to scan, and which blocks to look for. Nothing here depends on the clock."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict, deque
from typing import Any

import torch

from opscope.capture.engine import Block
from opscope.capture.fallback.growth import Signal
from opscope.capture.holders.autograd import in_backward
from opscope.capture.holders.roots import is_called_by_user, is_setting_up
from opscope.capture.holders.scan import Scan, Target
from opscope.capture.holders.search import RAN_OUT, WORK, collector_undisturbed
from opscope.capture.holders.source import Sources
from opscope.capture.session import Session
from opscope.log.codes import Origin
from opscope.log.notes.holders import Graph

# Once scans have done this much work, the next waits until the run has doubled in length.
_FREE_WORK = WORK
_LEAST_WORK = 10_000  # that one scan counts for
_MAX_HEAP_WALKS = 3  # and one more at the end
_NODES_BEFORE_ROUTINE_SCAN = 100_000  # made by autograd; the number doubles each time

_FEW_BYTES = 2048  # less matters only for the graph that it may hold
_MANY_BYTES = 1 << 17  # in the tensors that a library makes ever longer
_LARGE_BLOCK = 1 << 20  # one that is worth checking for views by itself
_FIRST_ROUTINE_STEP = 4
_FIRST_COUNT, _OFTEN_COUNT = 4, 19

Due = dict[tuple[int, int], int]  # counts by site and signal


class Schedule:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._engine: Any = session.engine
        self._native = session.engine_name == "native"
        self._sources = Sources()
        self._busy = threading.Lock()
        self._work = self._heap_walks = 0
        self._length_at_last_scan = 0
        self._due: Due = {}  # yet to be scanned
        self._lost: Due = {}  # not found, and not yet sought in the whole heap
        self._ran_out = False

        self._steps, self._routine_step = 0, _FIRST_ROUTINE_STEP
        self._step_ends: deque[int] = deque([0, 0], 2)
        self._step_nodes: deque[int] = deque([0, 0], 2)  # the numbers of the next nodes then
        self._first_node = torch._C._autograd._get_sequence_nr()
        self._routine_nodes = _NODES_BEFORE_ROUTINE_SCAN
        self._graph_step = -1  # that of the last scan to see a graph
        self._follows_graph = False

        self._large: set[int] = set()  # serials, at the last check
        self._checked_for_views: set[int] = set()  # sites
        self._sought_in_heap: set[int] = set()  # sites
        self._sought_for_size: set[int] = set()  # sites
        self._resized_by_user: set[int] = set()  # sites
        self._found: set[int] = set()  # sites
        self._in_graphs: set[int] = set()  # sites

    def on_growth(self) -> None:
        self._consider(routine=False)

    def on_step(self) -> None:
        self._steps += 1
        self._step_ends.append(self._engine.now())
        self._step_nodes.append(torch._C._autograd._get_sequence_nr())
        if self._steps >= self._routine_step:
            self._routine_step = self._steps + max(3, self._steps // 2)
            self._consider(routine=True)
        elif self._due and self._is_affordable():
            self._consider(routine=False)

    def on_stop(self) -> None:
        self._due |= self._lost
        self._consider(routine=self._follows_graph, last=True)
        if self._ran_out:
            self._session.caveat(RAN_OUT)

    def _length(self) -> int:
        """How far the run has come: in steps, or in the iterations of a loop that has none."""
        return max([self._steps, *self._due.values()])

    def _is_affordable(self) -> bool:
        return self._work < _FREE_WORK or self._length() >= 2 * self._length_at_last_scan

    def _consider(self, routine: bool, last: bool = False) -> None:
        if not self._busy.acquire(blocking=False):
            return
        try:
            with collector_undisturbed():
                self._take_growth()
                if last or self._is_affordable():
                    self._scan(routine, last)
        finally:
            self._busy.release()

    def _take_growth(self) -> None:
        rows = self._engine.take_growth()
        if not rows or (self._steps < 2 and is_setting_up()):
            return
        by_user = is_called_by_user()
        for site, signal, count in rows:
            if signal == Signal.SIZE:
                if site in self._sought_for_size or not (self._native or by_user):
                    continue  # the Python engine would ask again for each layer of a KV cache
                if by_user:
                    self._resized_by_user.add(site)
            # Within a step, a graph that awaits backward need not be looked at so often.
            again = self._graph_step == self._steps and not self._follows_graph
            known = signal == Signal.DEPTH or site in self._in_graphs
            if not (again and known and _FIRST_COUNT < count < _OFTEN_COUNT):
                self._due[site, signal] = count

    def _scan(self, routine: bool, last: bool) -> None:
        length, due, self._due = self._length(), self._due, {}
        targets = self._targets(due)
        deepens = any(signal == Signal.DEPTH for _, signal in due)
        if not (targets or deepens or (routine and self._wants_routine_scan())):
            return
        session = self._session
        # Walking every object would copy the pages of a forked child's parent.
        may_walk_heap = (last or self._heap_walks < _MAX_HEAP_WALKS) and not session.forked
        if in_backward() and not last:  # no graph can be read there, so look again after the step
            self._due, may_walk_heap = due, False
        scan = Scan(session.engine, self._sources, targets)
        with session.muted():
            notes = scan.run(may_walk_heap)
        self._work += max(scan.work, _LEAST_WORK)
        self._length_at_last_scan = max(length, self._length_at_last_scan)
        self._ran_out |= scan.ran_out
        if scan.walked_heap:
            self._heap_walks += 1
            self._sought_in_heap.update(target.site for target in scan.lost)
        elif not session.forked:
            # Even those that an earlier scan found: a running method may have had them by chance.
            self._lost |= {(target.site, Signal.COUNT): 0 for target in scan.lost}
        graphs = [note.graph for note in notes if note.graph and not note.transient]
        self._follows_graph = any(map(self._is_worth_following, graphs))
        self._graph_step = self._steps if graphs else self._graph_step
        for note in notes:
            self._found.update(sample.site for sample in note.piles)
            if note.in_graph:
                self._in_graphs.update(sample.site for sample in note.piles)
            session.write_note(note, site=0)

    def _is_worth_following(self, graph: Graph) -> bool:
        """Whether it is old, and has nothing to wait for. Further scans show how it grows."""
        old = graph.oldest < self._step_nodes[0] or not self._steps
        return old and bool(graph.spent or not graph.saving)

    def _nodes_made(self) -> int:
        return torch._C._autograd._get_sequence_nr() - self._first_node

    def _wants_routine_scan(self) -> bool:
        """Without operators nothing signals a graph that grows and holds no tensor."""
        settings = self._session.settings
        signalled = self._native and settings.level == "ops" and not settings.steps
        if not self._nodes_made():
            return False
        if self._follows_graph or signalled:
            return self._follows_graph
        if self._steps == _FIRST_ROUTINE_STEP:
            return not self._native or self._carries_a_tensor()
        if self._nodes_made() < self._routine_nodes:
            return False
        self._routine_nodes = 2 * self._nodes_made()
        return True

    def _carries_a_tensor(self) -> bool:
        """Whether one that was made here has outlasted a step, and is no part of a model."""
        blocks = map(Block._make, self._engine.live_blocks() or ())
        return any(b.site and not b.category and b.time < self._step_ends[0] for b in blocks)

    def _targets(self, due: Due) -> list[Target]:
        sites = {site for site, signal in due if signal != Signal.DEPTH}
        by_site: dict[int, list[Block]] = defaultdict(list)
        large: list[Block] = []
        live = map(Block._make, self._engine.growing_blocks(list(sites), _LARGE_BLOCK) or ())
        for block in sorted(live, key=lambda block: block.time):
            if block.origin != Origin.INHERITED:
                (by_site[block.site] if block.site in sites else large).append(block)
        targets = [] if due else self._lasting(large)
        resized = []
        for site, blocks in by_site.items():
            target = self._older_blocks(site, blocks) if (site, Signal.COUNT) in due else None
            if target:
                targets.append(target)
            elif (site, Signal.SIZE) in due:
                resized.append(site)
        # A library's small KV cache is not worth a scan. It is signalled again as it grows.
        size = sum(block.size for site in resized for block in by_site[site])
        if size >= _MANY_BYTES or self._resized_by_user.intersection(resized):
            self._sought_for_size.update(resized)
            targets += [Target(site, by_site[site][:1]) for site in resized]
        return targets

    def _lasting(self, large: list[Block]) -> list[Target]:
        """One block a site is checked for views, once it has lasted from one check to the next."""
        earlier, self._large = self._large, {block.serial for block in large}
        lasting = {b.site: b for b in large if b.serial in earlier and b.site and not b.category}
        fresh = [site for site in lasting if site not in self._checked_for_views]
        self._checked_for_views.update(fresh)
        return [Target(site, [lasting[site]]) for site in fresh]

    def _older_blocks(self, site: int, blocks: list[Block]) -> Target | None:
        spans_steps = blocks[0].time < self._step_ends[0] < self._step_ends[1] < blocks[-1].time
        if any(block.category and not block.category % 2 for block in blocks):
            # Parameters and their like grow in number as a model is built. They leak when whole
            # models do, and then the same module's come again and again.
            modules = Counter(block.module for block in blocks if block.module)
            if not spans_steps and max(modules.values(), default=0) < 3:
                return None
        size = sum(block.size for block in blocks)
        if len(blocks) < 3 or (size < _FEW_BYTES and not self._nodes_made()):
            return None
        # The newest are still in the hands of the code that made them.
        older = blocks[: (len(blocks) + 1) // 2]
        # A graph is out of sight for a moment while a function returns it.
        many = len(blocks) >= 7 and site not in self._in_graphs
        serious = size >= 2 * _FEW_BYTES and (spans_steps or many)
        serious &= site not in self._sought_in_heap
        return Target(site, older, spans_steps, serious, site in self._found)
