"""The one reader of a process's events.

It gives a span for each volume, and goes on where it stopped, so that it serves a finished log and
a growing one alike. After a volume that is missing or damaged, it resumes from the next one's list.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from opscope.common.errors import OpscopeError
from opscope.log import contract
from opscope.log.codes import Origin
from opscope.log.contract import LOW_24, LOW_40, Kind
from opscope.log.reader import words as decoding
from opscope.log.reader.definitions import Definitions
from opscope.log.reader.folder import ProcessFiles
from opscope.log.reader.spans import Index, Span, compact, concatenate, stack
from opscope.log.reader.volumes import DamageError, UncheckedVolume, Volume, read_live
from opscope.log.reader.words import Columns, Stretch, ThreadDecoder
from opscope.trace.model import BEFORE, NEVER, Accesses, Blocks, Ops, Trace, is_time
from opscope.trace.sites import Site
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


class LogReader:
    def __init__(self, folder: Path) -> None:
        self.files = ProcessFiles(folder)
        self.definitions = Definitions(Trace("opscope", str(folder)), self.files.meta.version)
        self.reached = 0  # the number of the latest volume that was read
        self.ends_early = False  # damage hides the events after the latest span
        self._defined_bytes = 0
        self._growing: dict[int, Volume] = {}
        self._tables = _Tables(self.definitions, self.files.meta.begin_ns)

    def read_definitions(self) -> bool:
        """Gives whether there were new ones."""
        text = self.files.read(contract.DEFINITIONS, self._defined_bytes)
        if whole := text.rfind(b"\n") + 1:  # the last line may be torn
            self.definitions.feed(text[:whole])
            self._defined_bytes += whole
        return bool(whole)

    def spans(self, first: int = 0) -> Iterator[Span]:
        """The events that are new as of the latest `files.look()`, from volume `first` on."""
        self.read_definitions()
        has_latest = self.files.account_for_volumes()
        for volume, stretches, listed in self._read_volumes(first):
            if self.files.process.state == "running":
                self.read_definitions()  # after the events, so that all of theirs are there
            if listed:
                self._tables.resume(*listed)
            span = self._tables.advance(volume.number, stretches)
            if volume.damage and self.files.meta.engine != "python":  # which writes in order
                span = _cut(span, _last_chunk_ns(stretches))
            yield span
        self.ends_early |= not has_latest

    def empty_span(self) -> Span:
        return self._tables.advance(0, [])

    def times_at(self, site: Site, op: str | None, thread: int | None) -> Column:
        """When an operator, or with None an allocation, was at a site. It is cheaper than spans."""
        self.read_definitions()
        trace, translate = self.definitions.trace, self.definitions.translate

        def is_wanted(sites: Column, payloads: Column) -> Column:
            rows = np.flatnonzero(translate("site", sites) == trace.sites.find(site))
            if op is None:
                return rows
            return rows[translate("op", payloads[rows] >> 24) == trace.strings.find(op)]

        kind, times = Kind.ALLOC if op is None else Kind.BEGIN, [np.zeros(0, np.int64)]
        for _, stretches, _ in self._read_volumes(0):
            own = (each.words for each in stretches if thread in (None, each.thread))
            times += [decoding.times_of(words, kind, is_wanted) for words in own]
        return np.sort(np.concatenate(times))

    def _read_volumes(
        self, first: int
    ) -> Iterator[tuple[Volume, list[Stretch], tuple[Column, Column] | None]]:
        """With each, the list of what was live, if it does not go on from the one before."""
        files, process = self.files, self.files.process
        running, closed = process.state == "running", process.state == "finished"
        new = [number for number in files.volumes if number > self.reached and number >= first]
        kind = UncheckedVolume if files.meta.version == 1 else Volume
        volumes = [volume for volume in self._growing.values() if volume.number >= first - 1]
        volumes += [kind(files.folder, number) for number in new]
        for volume in reversed(volumes):
            with contextlib.suppress(FileNotFoundError):
                volume.find_chunks()
        # A thread may still finish an event in the volume before the latest.
        self._growing = {volume.number: volume for volume in volumes[-2:]}
        for volume in volumes:
            number, listed = volume.number, None
            if self.ends_early and number <= self.reached:
                continue
            name = f"{contract.LIVE}.{number}"
            try:
                if self.ends_early or number > self.reached + 1:
                    listed = read_live(files.folder, number, files.meta.version)
                name = volume.path.name
                stretches = volume.read(
                    running, closed and not process.dropped, volume is volumes[-1]
                )
                volume.path.stat()  # one that was dropped meanwhile has been read as zeros
            except (FileNotFoundError, DamageError) as error:
                if not running:
                    files.damage[name] = str(error) if type(error) is DamageError else "is missing"
                self.ends_early |= number >= self.reached or not running
                continue
            if volume.damage:
                files.damage[name] = volume.damage
            is_new = number > self.reached
            self.reached, self.ends_early = max(number, self.reached), bool(volume.damage)
            if stretches or is_new:
                yield volume, stretches, listed


def _last_chunk_ns(stretches: list[Stretch]) -> int:
    """When the last sound chunk began. A later chunk, of any thread, has no earlier event."""
    for _, words in reversed(stretches):
        if len(clocks := words[decoding.kinds_of(words) == Kind.CLOCK]):
            return int(decoding.clock_time(clocks)[0])
    return 0


def _cut(span: Span, end_ns: int) -> Span:
    """The span as it stood at that time."""
    end_ns = min(max(end_ns, span.begin_ns), span.end_ns)
    masks = {n: t.time_ns <= end_ns for n, t in span.tables.items() if hasattr(t, "time_ns")}
    span = span.take(
        ops=(span.ops.begin_ns <= end_ns) | span.is_carried("ops"),
        blocks=(span.blocks.alloc_ns <= end_ns) | span.is_carried("blocks"),
        **masks,
    )
    ops, blocks, freed = span.ops, span.blocks, span.blocks.free_ns <= end_ns
    span.tables["blocks"] = replace(
        blocks, free_ns=np.where(freed, blocks.free_ns, NEVER), free_site=blocks.free_site * freed
    )
    span.tables["ops"] = replace(ops, end_ns=np.where(ops.end_ns <= end_ns, ops.end_ns, NEVER))
    return replace(span, end_ns=end_ns)


class _Tables:
    """Turns words into spans. Between them it holds the live blocks and the operators in flight."""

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
        # Freeing one large array makes glibc keep a batch's temporaries for the next one, where
        # it would hand them back to the system and fault them in again.
        np.empty(24 * 2**20, np.uint8)

    def resume(self, rows: Column, threads: Column) -> None:
        """Start again from a volume's list. Blocks that were live before the gap keep their ids."""
        translate, before = self._definitions.translate, self._open
        serial, origin = rows["serial"] & LOW_40, rows["origin"] & 0x7F
        known = Index(before.blocks.serial).rows(serial)
        ids = np.append(before.ids["blocks"], np.int32(-1))[known]
        ids[known < 0] = self._new_ids("blocks", int((known < 0).sum()))
        blocks = Blocks(
            size=rows["size"] & LOW_40,
            device=translate("device", rows["device"]),
            address=rows["address"].astype(np.uint64),
            alloc_ns=np.where(origin == Origin.EARLIER, BEFORE, rows["alloc_ns"] & NEVER - 1),
            site=translate("site", rows["site"]),
            op=np.append(before.blocks.op, -1)[known],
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
