"""Join the traces of several processes into one, and take them apart again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import fields, replace

import numpy as np

from opscope.trace.model import Trace
from opscope.trace.table import Column, Table

_POOLS = ("strings", "sites", "layouts")
_NUMBERED = ("processes", "ops", "blocks")


def merge(traces: Sequence[Trace]) -> Trace:
    """The traces must share a clock. Rows keep their order, trace after trace."""
    if len(traces) == 1:
        return traces[0]
    merged = Trace(
        format=traces[0].format,
        path=traces[0].path,
        complete=all(trace.complete for trace in traces),
        timed=all(trace.timed for trace in traces),
        features=set().union(*(trace.features for trace in traces)),
        caveats=list(dict.fromkeys(caveat for trace in traces for caveat in trace.caveats)),
    )
    counts: Counter[str] = Counter()
    starts = dict.fromkeys(_NUMBERED, 0)
    parts: dict[str, list[Table]] = {name: [] for name in merged.tables()}
    for trace in traces:
        pools = {
            name: np.array([getattr(merged, name).add(value) for value in getattr(trace, name)])
            for name in _POOLS
        }
        for name, table in trace.tables().items():
            parts[name].append(renumber(table, pools, starts))
        merged.notes += [
            note._replace(
                process=note.process + starts["processes"], site=int(pools["sites"][note.site])
            )
            for note in trace.notes
        ]
        merged.processes += trace.processes
        counts.update(trace.counts)
        for name in _NUMBERED:
            starts[name] += len(getattr(trace, name))
    merged.counts = dict(counts)
    for name, tables in parts.items():
        setattr(merged, name, type(tables[0]).concatenate(tables))
    return merged


def renumber(table: Table, pools: dict[str, Column], starts: dict[str, int]) -> Table:
    changed = {}
    for spec in fields(table):
        values, target = getattr(table, spec.name), spec.metadata["refers"]
        if target in pools:
            changed[spec.name] = pools[target][values]
        elif starts.get(target):
            changed[spec.name] = np.where(values < 0, values, values + starts[target])
    return replace(table, **changed)


def select(trace: Trace, processes: Sequence[int], during: tuple[int, int] | None = None) -> Trace:
    """The trace of these processes alone. It shares its pools with `trace`.

    With `during`, it has only the operators that began then, and the blocks that were live then.
    """
    kept = {"processes": np.isin(np.arange(len(trace.processes)), processes)}
    for name, table in trace.tables().items():  # operators come before their accesses
        owner, column = ("ops", "op") if name == "accesses" else ("processes", "process")
        kept[name] = kept[owner][getattr(table, column)]
        if during and name == "ops":
            kept[name] &= (during[0] <= trace.ops.begin_ns) & (trace.ops.begin_ns < during[1])
        elif during and name == "blocks":
            kept[name] &= (during[0] < trace.blocks.free_ns) & (trace.blocks.alloc_ns < during[1])
    # Each ends with a spare row, for references of -1.
    rows = {n: np.append(np.where(kept[n], kept[n].cumsum() - 1, -1), -1) for n in _NUMBERED}
    part = replace(
        trace,
        counts={},
        caveats=list(trace.caveats),
        processes=[trace.processes[row] for row in sorted(processes)],
        notes=[
            note._replace(process=int(rows["processes"][note.process]))
            for note in trace.notes
            if kept["processes"][note.process]
        ],
    )
    for name, table in trace.tables().items():
        setattr(part, name, renumber(table.take(kept[name]), rows, {}))
    return part
