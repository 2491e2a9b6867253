"""One process's live blocks, with a bounded number of its latest events."""

from __future__ import annotations

import numpy as np

from opscope.log.reader.blocks import SerialIndex, join_blocks
from opscope.log.reader.definitions import Definitions
from opscope.log.reader.words import Columns, Events, ThreadDecoder
from opscope.trace.model import NEVER, Ops, Trace
from opscope.trace.table import Column


class _Rows:
    """Columns that are joined only when they are read."""

    def __init__(self, columns: Columns) -> None:
        self._parts = [columns]

    def add(self, columns: Columns) -> None:
        if len(next(iter(columns.values()))):
            self._parts.append(columns)

    def columns(self) -> Columns:
        if len(parts := self._parts) > 1:
            self._parts = [{key: np.concatenate([p[key] for p in parts]) for key in parts[0]}]
        return dict(self._parts[0])

    def keep(self, rows: Column) -> None:
        self._parts = [{key: values[rows] for key, values in self.columns().items()}]


class Window:
    """It holds the log's own numbers, so that their definitions can be read after the events."""

    def __init__(self, carried: Columns | None = None) -> None:
        """`carried` are the allocations that were live at the volume where reading begins."""
        empty = ThreadDecoder().decode(np.zeros(0, np.int64), 0)
        self._allocs, self._frees = _Rows(carried or empty.allocs), _Rows(empty.frees)
        self._ops = _Rows(empty.ops | {"thread": np.zeros(0, np.int64)})
        self._no_tags = empty.tags
        self._carried = np.sort(self._allocs.columns()["serial"])
        self._last_edges: dict[int, int] = {}  # when each thread last began or ended an operator
        self._added = 0
        self._first_ns = NEVER
        self._partial = carried is not None
        self._trimmed_ns = 0

    def add(self, thread: int, events: Events, limit: int) -> None:
        allocs, frees, ops = events.allocs, events.frees, events.ops
        if len(self._carried):  # the volume may repeat some of those
            at = np.searchsorted(self._carried[:-1], allocs["serial"])
            if (repeated := self._carried[at] == allocs["serial"]).any():
                allocs = {key: values[~repeated] for key, values in allocs.items()}
        self._allocs.add(allocs)
        self._frees.add(frees)
        self._ops.add(ops | {"thread": np.full(len(ops["name"]), thread)})
        if len(ops["name"]) or events.earlier_end:
            edges = [self._last_edges.get(thread, 0), *ops["begin_ns"][-1:].tolist()]
            edges += [events.earlier_end[1]] if events.earlier_end else []
            self._last_edges[thread] = max(edges)
        for times in (allocs["alloc_ns"], frees["time_ns"], ops["begin_ns"]):
            self._first_ns = int(times.min(initial=self._first_ns))
        self._added += max(len(frees["serial"]), len(ops["name"]))
        if self._added > limit // 2:
            self._trim(limit)

    def _trim(self, limit: int) -> None:
        self._added = 0
        allocs, frees = self._allocs.columns(), self._frees.columns()
        rows = SerialIndex(allocs["serial"]).rows(frees["serial"])
        # A free whose allocation is in another thread's chunk, yet to be read, waits for it.
        old = (rows >= 0) & _older(frees["time_ns"], limit)
        if old.any():
            self._trimmed_ns = max(self._trimmed_ns, int(frees["time_ns"][old].max()))
            kept = np.ones(len(allocs["serial"]), bool)
            kept[rows[old]] = False
            self._allocs.keep(kept)
            self._frees.keep(~old)
        ops = self._settled_ops()
        old = _older(ops["begin_ns"], limit) & (ops["end_ns"] != NEVER)
        if old.any():
            self._trimmed_ns = max(self._trimmed_ns, int(ops["begin_ns"][old].max()))
            self._ops.keep(~old)

    def _settled_ops(self) -> Columns:
        """An operator that ended in another batch than it began in is left without a duration."""
        ops = self._ops.columns()
        for row in np.flatnonzero(ops["end_ns"] == NEVER):
            if ops["begin_ns"][row] < self._last_edges[int(ops["thread"][row])]:
                ops["end_ns"][row] = ops["begin_ns"][row]
        return ops

    def fill(self, trace: Trace, definitions: Definitions) -> None:
        """Give `trace` its blocks, segments and operators."""

        def translated(columns: Columns, **tables: str) -> Columns:
            return columns | {k: definitions.translate(t, columns[k]) for k, t in tables.items()}

        allocs = translated(self._allocs.columns(), site="site", device="device")
        del allocs["op"]
        frees = translated(self._frees.columns(), site="site")
        trace.blocks, trace.segments = join_blocks(allocs, frees, self._no_tags, definitions, 0)
        ops = Ops(**translated(self._settled_ops(), name="op", site="site"))
        in_order = (ops.begin_ns[1:] >= ops.begin_ns[:-1]).all()
        trace.ops = ops if in_order else ops.take(np.argsort(ops.begin_ns, kind="stable"))
        begun = 0
        if self._partial:
            latest = int(allocs["alloc_ns"].max(initial=trace.processes[0].begin_ns))
            begun = latest if self._first_ns == NEVER else self._first_ns
        trace.processes[0].detail_from_ns = max(begun, self._trimmed_ns)


def _older(times: Column, limit: int) -> Column:
    """A mask of all but the latest `limit`."""
    if len(times) <= limit:
        return np.zeros(len(times), bool)
    return times < np.partition(times, -limit)[-limit]
