"""Decide when a scan is worth its time, and which blocks it should look for."""

from __future__ import annotations

import contextlib
import gc
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from types import CellType
from typing import Any

import torch

from opscope.capture.engine import Block
from opscope.capture.fallback.growth import Signal
from opscope.capture.holders.roots import calling_code, is_setting_up, is_users
from opscope.capture.holders.scan import Scan, Target
from opscope.capture.holders.source import Sources
from opscope.capture.session import Session
from opscope.log.codes import Origin

MAX_SCANS = 200
MAX_DEEP_SCANS = 3
# All scans together may take so many seconds of CPU, and this share of the run.
_FREE_SECONDS, _SHARE = 0.5, 0.01
_ROUTINE_SHARE = 0.003  # for those that no sign of growth asked for
_USUAL_SECONDS = 0.01

_SMALL_PILE = 2048  # bytes: less matters only for the graph that it may hold
_LARGE_BLOCK = 1 << 20  # one that is worth checking for views by itself
_FIRST_ROUTINE_STEP = 4
_FIRST_COUNT, _OFTEN_COUNT = 4, 19
_BALLAST = 4096


class Schedule:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._engine: Any = session.engine
        self._native = session.engine_name == "native"
        self._sources = Sources()
        self._busy = threading.Lock()
        self._began, self._spent = time.monotonic(), 0.0
        self._scans = self._deep_scans = 0
        self._due: dict[tuple[int, int], int] = {}  # counts by site and signal, yet to be scanned
        self._step_ends: deque[int] = deque([0, 0], 2)
        self._step_nodes: deque[int] = deque([0, 0], 2)  # the numbers of the next nodes then
        self._steps, self._routine_step = 0, _FIRST_ROUTINE_STEP
        self._first_node = torch._C._autograd._get_sequence_nr()
        self._large: set[int] = set()  # serials, at the last check
        self._checked_for_views: set[int] = set()  # sites
        self._sought_deep: set[int] = set()  # sites
        self._in_graphs: set[int] = set()  # sites
        self._graph_step = -1  # that of the last scan to see a graph
        self._suspects_graph = False
        # Freeing one takes one off the count that starts the garbage collector.
        self._ballast = [CellType() for _ in range(_BALLAST)]

    def on_growth(self) -> None:
        self._consider(routine=False)

    def on_step(self) -> None:
        self._steps += 1
        self._step_ends.append(self._engine.now())
        self._step_nodes.append(torch._C._autograd._get_sequence_nr())
        if self._steps >= self._routine_step:
            self._routine_step = self._steps + max(3, self._steps // 2)
            self._consider(routine=True)
        elif self._due and self._affordable():
            self._consider(routine=False)

    def on_stop(self) -> None:
        self._consider(routine=self._suspects_graph)

    def _affordable(self) -> bool:
        allowed = _FREE_SECONDS + _SHARE * (time.monotonic() - self._began)
        return self._scans < MAX_SCANS and self._spent < allowed

    def _consider(self, routine: bool) -> None:
        if not self._busy.acquire(blocking=False):
            return
        began = time.thread_time()
        try:
            with self._collector_undisturbed():
                self._take_growth()
                if self._affordable():
                    self._scan(routine)
        finally:
            self._spent += time.thread_time() - began
            self._busy.release()

    def _take_growth(self) -> None:
        rows = self._engine.take_growth()
        if not rows or (self._steps < 2 and is_setting_up()):
            return
        code = calling_code()
        for site, signal, count in rows:
            if signal == Signal.SIZE and not (code and is_users(code.co_filename)):
                continue  # a library's KV cache
            # Within a step, a graph that awaits backward need not be looked at so often.
            again = self._graph_step == self._steps and not self._suspects_graph
            known = signal == Signal.DEPTH or site in self._in_graphs
            if not (again and known and _FIRST_COUNT < count < _OFTEN_COUNT):
                self._due[site, signal] = count

    @contextlib.contextmanager
    def _collector_undisturbed(self) -> Iterator[None]:
        """What a scan leaves in Python's free lists would bring the next collection forward."""
        enabled, before = gc.isenabled(), gc.get_count()[0]
        gc.disable()
        try:
            yield
        finally:
            if (excess := gc.get_count()[0] - before) > 0:
                del self._ballast[-excess:]
            if enabled:
                gc.enable()

    def _scan(self, routine: bool) -> None:
        due, self._due = self._due, {}
        targets = self._targets(due)
        deepens = any(signal == Signal.DEPTH for _, signal in due)
        if not (targets or deepens or (routine and self._wants_routine_scan())):
            return
        self._scans += 1
        session, began = self._session, time.thread_time()
        # Walking every object would copy the pages of a forked child's parent.
        may_go_deep = self._deep_scans < MAX_DEEP_SCANS and not session.forked
        scan = Scan(session.engine, self._sources, targets)
        with session.muted():
            notes = scan.run(may_go_deep)
        if scan.went_deep:
            self._deep_scans += 1
            self._sought_deep.update(target.site for target in targets)
            if self._deep_scans == 1:  # it must not leave the scans after it with no time
                self._spent -= time.thread_time() - began
        graphs = [note["graph"] for note in notes if "graph" in note and not note["transient"]]
        self._suspects_graph = any(map(self._is_suspect, graphs))
        self._graph_step = self._steps if graphs else self._graph_step
        for note in notes:
            self._in_graphs.update(pile["site"] for pile in note["piles"] if note["in_graph"])
            session.note("holder", note, site=0)

    def _is_suspect(self, graph: dict[str, int]) -> bool:
        """Whether it is old, and has nothing to wait for. Further scans show how it grows."""
        old = graph["oldest"] < self._step_nodes[0] or not self._steps
        return old and bool(graph["spent"] or not graph["saving"])

    def _builds_graphs(self) -> bool:
        return torch._C._autograd._get_sequence_nr() != self._first_node

    def _wants_routine_scan(self) -> bool:
        """Without operators nothing signals a graph that grows and holds no tensor."""
        settings = self._session.settings
        signalled = self._native and settings.level == "ops" and not settings.steps
        if not self._builds_graphs():
            return False
        if self._suspects_graph or signalled:
            return self._suspects_graph
        if self._steps == _FIRST_ROUTINE_STEP:
            return not self._native or self._carries_a_tensor()
        return self._spent + _USUAL_SECONDS < _ROUTINE_SHARE * (time.monotonic() - self._began)

    def _carries_a_tensor(self) -> bool:
        """Whether one that was made here has outlasted a step, and is no part of a model."""
        blocks = map(Block._make, self._engine.live_blocks() or ())
        return any(b.site and not b.category and b.time < self._step_ends[0] for b in blocks)

    def _targets(self, due: dict[tuple[int, int], int]) -> list[Target]:
        sites = {site for site, signal in due if signal != Signal.DEPTH}
        by_site: dict[int, list[Block]] = defaultdict(list)
        large: list[Block] = []
        for block in self._live_blocks(sites):
            (by_site[block.site] if block.site in sites else large).append(block)
        targets = [] if due else self._lasting(large)
        for site, blocks in by_site.items():
            blocks.sort(key=lambda block: block.time)
            if (site, Signal.SIZE) in due:
                targets.append(Target(site, blocks[:1], 1, False, False))
            elif target := self._pile(site, blocks):
                targets.append(target)
        return targets

    def _lasting(self, large: list[Block]) -> list[Target]:
        """One block a site is checked for views, once it has lasted from one check to the next."""
        earlier, self._large = self._large, {block.serial for block in large}
        lasting = {b.site: b for b in large if b.serial in earlier and b.site and not b.category}
        fresh = lasting.keys() - self._checked_for_views
        self._checked_for_views |= fresh
        return [Target(site, [lasting[site]], 1, False, False) for site in fresh]

    def _live_blocks(self, sites: set[int]) -> Iterator[Block]:
        blocks = map(Block._make, self._engine.growing_blocks(list(sites), _LARGE_BLOCK) or ())
        return (block for block in blocks if block.origin != Origin.INHERITED)

    def _pile(self, site: int, blocks: list[Block]) -> Target | None:
        spans_steps = blocks[0].time < self._step_ends[0] < self._step_ends[1] < blocks[-1].time
        if any(block.category and not block.category % 2 for block in blocks):
            # Parameters and their like pile up as a model is built. They leak when whole models
            # do, and then the same module's come again and again.
            modules = Counter(block.module for block in blocks if block.module)
            if not spans_steps and max(modules.values(), default=0) < 3:
                return None
        size = sum(block.size for block in blocks)
        if len(blocks) < 3 or (size < _SMALL_PILE and not self._builds_graphs()):
            return None
        # The newest are still in the hands of the code that made them.
        older = blocks[: (len(blocks) + 1) // 2]
        # A graph is out of sight for a moment while a function returns it.
        tall = len(blocks) >= 7 and site not in self._in_graphs
        serious = size >= 2 * _SMALL_PILE and (spans_steps or tall)
        return Target(
            site, older, len(blocks), spans_steps, serious and site not in self._sought_deep
        )
