"""The SQL tables of a long recording, read a volume at a time."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from opscope.analysis.categories import categorise
from opscope.analysis.phases import with_phases_of
from opscope.api.loading import load_trace
from opscope.log.notes.devices import Attached
from opscope.log.reader.stream import VolumeTrace, volume_traces
from opscope.trace.columns import find
from opscope.trace.lookup import at_rows
from opscope.trace.merge import renumber
from opscope.trace.model import Accesses, Blocks, Trace, Values
from opscope.trace.notes import notes_of
from opscope.trace.sql import Source
from opscope.trace.sql.tables import TABLES, Field, Fields
from opscope.trace.table import Column


def tables_of(trace: Trace) -> Source:
    """A folded trace has only some of its operators and blocks: the rest come from its logs."""
    if not trace.folded_spans():
        return Source(trace)
    if any(note.data.history for note in notes_of(trace, Attached)):
        return Source(load_trace(trace.path))  # such blocks are joined across volumes
    return Source(trace, partial(_batches, trace))


def _batches(folded: Trace, names: Collection[str]) -> Iterator[tuple[str, Fields]]:
    counts = {"ops": 0, "blocks": 0, "accesses": 0, "fingerprints": 0}
    categories = "blocks" in names or "fingerprints" in names
    for number, process in enumerate(folded.processes):
        before = dict(counts)
        translator = _Translator(folded, number)
        for volume in volume_traces(Path(process.folder)):
            trace = translator.translate(volume, categories)
            op_ids, block_ids = (
                ids.astype(np.int64) + before[name]
                for name, ids in (("ops", volume.op_ids), ("blocks", volume.block_ids))
            )
            counts["ops"] = max(counts["ops"], int(op_ids.max(initial=-1)) + 1)
            counts["blocks"] = max(counts["blocks"], int(block_ids.max(initial=-1)) + 1)
            if "ops" in names:
                yield "ops", _rows(TABLES["ops"](trace), volume.final_ops, id=op_ids)
            if "blocks" in names:
                made_by = np.where(volume.made_by < 0, -1, volume.made_by + np.int64(before["ops"]))
                fields, op = TABLES["blocks"](trace), translator.op_names(volume, trace)
                rows = _rows(fields, volume.final_blocks, id=block_ids, op_id=made_by, op=op)
                yield "blocks", rows
            of_operators: dict[str, Accesses | Values] = {
                "accesses": trace.accesses,
                "fingerprints": trace.values,
            }
            for name, table in of_operators.items():
                if name in names:
                    ids = {
                        "id": counts[name] + np.arange(len(table)),
                        "op_id": at_rows(op_ids, table.op, -1),
                        "block_id": at_rows(block_ids, table.block, -1),
                    }
                    yield name, _rows(TABLES[name](trace), slice(None), **ids)
                    counts[name] += len(table)


def _rows(fields: Fields, chosen: Column | slice, **replaced: Column) -> Fields:
    """The chosen rows, with an `id`. Fields that shared their values still do."""
    fields = {"id": Field(replaced["id"])} | fields
    fields |= {name: fields[name]._replace(values=values) for name, values in replaced.items()}
    taken = {id(field.values): field.values[chosen] for field in fields.values()}
    return {name: field._replace(values=taken[id(field.values)]) for name, field in fields.items()}


class _Translator:
    """Puts the volumes of one process in the terms of the folded trace."""

    def __init__(self, folded: Trace, process: int) -> None:
        self._folded, self._process = folded, process
        self._known = folded.blocks.take(folded.blocks.process == process)
        self._pools: dict[str, list[int]] = {"strings": [], "sites": [], "layouts": []}
        self._open_ids = self._open_names = np.zeros(0, np.int32)

    def translate(self, volume: VolumeTrace, categories: bool) -> Trace:
        own, folded = volume.trace, self._folded
        if categories:
            categorise(own)
        for name, positions in self._pools.items():
            positions += map(getattr(folded, name).add, getattr(own, name)[len(positions) :])
        pools = {name: np.array(positions, np.int32) for name, positions in self._pools.items()}
        starts = {"processes": self._process}
        tables = {
            name: renumber(getattr(own, name), pools, starts)
            for name in ("ops", "accesses", "values", "blocks")
        }
        trace = with_phases_of(folded, replace(folded, **tables))  # type: ignore[arg-type]
        return replace(trace, blocks=self._completed(trace.blocks)) if categories else trace

    def _completed(self, blocks: Blocks) -> Blocks:
        """The folded trace has seen the whole life of each long-lived block, and names devices."""
        rows = find(self._known.serial, blocks.serial)
        known = rows >= 0
        devices = np.arange(len(self._folded.strings), dtype=np.int32)
        devices[blocks.device[known]] = self._known.device[rows[known]]
        better = {
            name: np.where(known, at_rows(getattr(self._known, name), rows), getattr(blocks, name))
            for name in ("category", "module", "origin", "site", "free_ns")
        }
        return replace(blocks, **better, device=devices[blocks.device])

    def op_names(self, volume: VolumeTrace, trace: Trace) -> Column:
        """The name of each block's operator, which may have run in an earlier volume."""
        earlier = at_rows(self._open_names, find(self._open_ids, volume.block_ids))
        names = np.where(earlier != 0, earlier, at_rows(trace.ops.name, trace.blocks.op))
        self._open_ids = volume.block_ids[~volume.final_blocks]
        self._open_names = names[~volume.final_blocks]
        return names
