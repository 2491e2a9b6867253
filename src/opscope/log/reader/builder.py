"""Turns the words of one volume after another into spans."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from opscope.common.errors import OpscopeError
from opscope.log import contract
from opscope.log.codes import Origin
from opscope.log.contract import LOW_24, LOW_40
from opscope.log.reader import words as decoding
from opscope.log.reader.definitions import Definitions
from opscope.log.reader.spans import Index, Span, compact, concatenate, stack
from opscope.log.reader.words import Columns, Stretch, ThreadDecoder
from opscope.trace.lookup import at_rows
from opscope.trace.model import BEFORE, NEVER, Accesses, Blocks, Ops, is_time
from opscope.trace.table import Column

_MOST_IDS = 2**31 - 2**27  # of operators, and of blocks: ids have 32 bits
_MOST_WAITING_FREES = 2**14

# The definitions that the numbers in a column stand for, where that is not "site" for `site`.
_DEFINED = {
    "ops": {"name": "op"},
    "accesses": {"layout": "layout"},
    "allocs": {"device": "device"},
    "tags": {"module": "module"},
}
_NOT_DEFINED = ("", "float", "block")


class SpanBuilder:
    """Between spans it holds the live blocks and the operators in flight."""

    def __init__(self, definitions: Definitions, begin_ns: int) -> None:
        self._definitions = definitions
        self._now_ns = begin_ns
        self._decoders: dict[int, ThreadDecoder] = defaultdict(ThreadDecoder)
        self._next_ids = {"ops": 0, "blocks": 0}
        none = np.zeros(0, np.int32)
        tables = {"ops": Ops(), "blocks": Blocks()}
        self._open = Span(0, 0, tables, {"ops": none, "blocks": none}, {})
        self._after_gap = False
        self._listed: tuple[int, Index] | None = None  # a volume, and the serials in its list
        self._waiting_frees: list[Columns] = []
        # Freeing one large array raises glibc's mmap threshold. It then keeps a batch's
        # temporaries for the next batch, and does not fault them in again.
        np.empty(24 * 2**20, np.uint8)

    def resume(self, rows: Column, threads: Column) -> None:
        """Start again from a volume's list. Blocks that were live before the gap keep their ids."""
        translate, before = self._definitions.translate, self._open
        serial, origin = rows["serial"] & LOW_40, rows["origin"] & 0x7F
        known = Index(before.blocks.serial).rows(serial)
        ids = at_rows(before.ids["blocks"], known, -1)
        ids[known < 0] = self._new_ids("blocks", int((known < 0).sum()))
        blocks = Blocks(
            size=rows["size"] & LOW_40,
            device=translate("device", rows["device"]),
            address=rows["address"].astype(np.uint64),
            alloc_ns=np.where(origin == Origin.EARLIER, BEFORE, rows["alloc_ns"] & NEVER - 1),
            site=translate("site", rows["site"]),
            op=at_rows(before.blocks.op, known, -1),
            stream=rows["stream"],
            origin=origin,
            category=translate("label", rows["category"]),
            module=translate("module", rows["module"]),
            serial=serial,
        )
        in_flight = threads["end_ns"] < threads["begin_ns"]
        ops = Ops(
            begin_ns=threads["begin_ns"],
            end_ns=np.where(in_flight, NEVER, threads["end_ns"]),
            name=translate("op", threads["op_and_site"] >> 24),
            site=translate("site", threads["op_and_site"] & LOW_24),
            thread=threads["thread"],
        )
        op_ids, order = self._new_ids("ops", len(ops)), np.argsort(ids)
        self._decoders.clear()
        for thread, op in zip(ops.thread[in_flight], op_ids[in_flight], strict=True):
            self._decoders[int(thread)].open_op = int(op)
        tables = {"ops": ops, "blocks": blocks.take(order)}
        self._open = Span(0, 0, tables, {"ops": op_ids, "blocks": ids[order]}, {})
        self._after_gap = True

    def advance(self, volume: int, stretches: list[Stretch]) -> Span:
        before, first_ids = self._open, dict(self._next_ids)
        if self._after_gap:
            self._listed = volume, Index(before.blocks.serial)
        events, ends = self._decode(stretches)
        allocs = events.pop("allocs")
        if self._listed and self._listed[0] == volume:  # it may allocate some of those again
            fresh = self._listed[1].rows(allocs["serial"]) < 0
            allocs = {name: values[fresh] for name, values in allocs.items()}
        times = [events["ops"]["begin_ns"], allocs["alloc_ns"], events["frees"]["time_ns"]]
        if (earlier := allocs["origin"] == Origin.EARLIER).any():
            allocs["alloc_ns"] = np.where(earlier, BEFORE, allocs["alloc_ns"])

        new_ops = np.arange(first_ids["ops"], self._next_ids["ops"], dtype=np.int32)
        new_blocks = self._new_ids("blocks", len(allocs["serial"]))
        ids = {
            "ops": np.append(before.ids["ops"], new_ops),
            "blocks": np.append(before.ids["blocks"], new_blocks),
        }
        ops = _with_ends(stack([before.ops, Ops(**events.pop("ops"))]), ids["ops"], ends)
        blocks = stack([before.blocks, Blocks(**allocs)])
        by_serial = Index(blocks.serial)
        blocks = self._with_frees(blocks, by_serial, events.pop("frees"))
        blocks = self._with_tags(blocks, by_serial, events.pop("tags"))

        id_of_row = np.append(ids["blocks"], np.int32(-1))  # with a spare last one, for row -1
        accesses = events.pop("accesses")
        accesses["block"] = id_of_row[by_serial.rows(accesses["block"])]
        tables = {"ops": ops, "blocks": blocks, "accesses": Accesses(**accesses)}
        for record in contract.RECORDS.values():
            columns, empty = events[record.table], getattr(self._definitions.trace, record.table)
            for name in (field.name for field in record.fields if field.meaning == "block"):
                columns[name] = id_of_row[by_serial.rows(columns[name])]
            tables[record.table] = type(empty)(
                **{name: values for name, values in columns.items() if hasattr(empty, name)}
            )
            if record.table != "values":  # those of a device have the time of an earlier event
                times.append(columns["time_ns"])

        begin_ns = self._now_ns
        if self._after_gap:
            latest = int(before.blocks.alloc_ns.max(initial=begin_ns))
            begin_ns = min((int(own.min()) for own in times if len(own)), default=latest)
        times.append(ops.end_ns[is_time(ops.end_ns)])
        self._now_ns = max(int(own.max(initial=begin_ns)) for own in times)
        span = Span(begin_ns, self._now_ns, tables, ids, first_ids, self._after_gap)
        self._open = span.take(ops=ops.end_ns == NEVER, blocks=blocks.free_ns == NEVER)
        self._open.tables = {name: self._open.tables[name] for name in ids}
        self._after_gap = False
        return span

    def _new_ids(self, name: str, count: int) -> Column:
        self._next_ids[name] += count
        if max(self._next_ids.values()) > _MOST_IDS:
            raise OpscopeError(
                f"{self._definitions.trace.path} has more than 2 billion operators or blocks:"
                " record with a smaller --max-size"
            )
        return np.arange(self._next_ids[name] - count, self._next_ids[name], dtype=np.int32)

    def _decode(
        self, stretches: list[Stretch]
    ) -> tuple[dict[str, Columns], list[tuple[int, int, bool]]]:
        """The columns of each kind of event, and the ends of operators from earlier batches."""
        by_thread: dict[int, list[Column]] = defaultdict(list)
        for thread, words in stretches or [Stretch(0, np.zeros(0, np.int64))]:
            by_thread[thread].append(words)
        parts: dict[str, list[Columns]] = defaultdict(list)
        ends = []
        for thread, own in by_thread.items():
            for batch in decoding.batches(own):
                events = self._decoders[thread].decode(batch, self._next_ids["ops"])
                self._next_ids["ops"] += len(events.tables["ops"]["name"])
                ends += [events.earlier_end] if events.earlier_end else []
                for name, columns in events.tables.items():
                    parts[name].append(self._translate(name, columns, thread))
        return {
            name: {key: concatenate([part[key] for part in own]) for key in own[0]}
            for name, own in parts.items()
        }, ends

    def _translate(self, table: str, columns: Columns, thread: int) -> Columns:
        meanings = {"site": "site"} | _DEFINED.get(table, {})
        record = next((r for r in contract.RECORDS.values() if r.table == table), None)
        if record:
            meanings |= {f.name: f.meaning for f in record.fields if f.meaning not in _NOT_DEFINED}
        if record or table == "ops":
            columns["thread"] = np.broadcast_to(np.int64(thread), len(columns["site"]))
        for name in meanings.keys() & columns.keys():
            columns[name] = self._definitions.translate(meanings[name], columns[name])
        for name in columns.keys() & {"device", "origin", "stream", "offset", "builds_graph"}:
            columns[name] = compact(columns[name])
        return columns

    def _with_frees(self, blocks: Blocks, by_serial: Index, frees: Columns) -> Blocks:
        # In a growing log, a free may be read before its allocation, in another thread's chunk.
        frees = {k: concatenate([f[k] for f in (*self._waiting_frees, frees)]) for k in frees}
        rows = by_serial.rows(frees["serial"])
        unknown = np.flatnonzero(rows < 0)[-_MOST_WAITING_FREES:]
        self._waiting_frees = [{name: values[unknown] for name, values in frees.items()}]
        # A spare last row takes those of unknown blocks.
        free_ns, free_site = np.full(len(blocks) + 1, NEVER), np.zeros(len(blocks) + 1, np.int32)
        free_ns[rows], free_site[rows] = frees["time_ns"], frees["site"]
        free_ns = np.maximum(free_ns[:-1], blocks.alloc_ns + 1)
        return replace(blocks, free_ns=free_ns, free_site=free_site[:-1])

    def _with_tags(self, blocks: Blocks, by_serial: Index, tags: Columns) -> Blocks:
        rows = by_serial.rows(tags["serial"])
        if not len(rows):
            return blocks
        category, module = np.append(blocks.category, 0), np.append(blocks.module, 0)
        names = self._definitions.translate("label", tags["category"])
        by_user = tags["category"] % 2 == 1
        category[rows], module[rows] = names, tags["module"]
        category[rows[by_user]] = names[by_user]
        return replace(blocks, category=category[:-1], module=module[:-1])


def _with_ends(ops: Ops, ids: Column, ends: list[tuple[int, int, bool]]) -> Ops:
    if not ends:
        return ops
    ended, times, flags = zip(*ends, strict=True)
    end_ns, builds_graph, rows = ops.end_ns.copy(), ops.builds_graph.copy(), ids.searchsorted(ended)
    end_ns[rows], builds_graph[rows] = times, flags
    return replace(ops, end_ns=end_ns, builds_graph=builds_graph)
