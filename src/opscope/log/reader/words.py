"""Decodes event words, a batch at a time, with no loop over events."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from opscope.log import contract
from opscope.log.codes import Role
from opscope.log.contract import LONGEST_RECORD, LOW_24, LOW_40, LOW_56, Kind
from opscope.trace.model import NEVER
from opscope.trace.table import Column

BATCH_WORDS = 1 << 17  # small enough to stay in the processor's cache

Columns = dict[str, Column]


class Stretch(NamedTuple):
    """Consecutive words of one thread."""

    thread: int
    words: Column


def kinds_of(words: Column) -> Column:
    return np.ascontiguousarray(words.view(np.uint8)[7::8])


def clock_time(words: Column) -> Column:
    return (words & 2**46 - 1) << 16


def batches(stretches: list[Column]) -> Iterator[Column]:
    """Short stretches are joined, and long ones are cut between records."""
    waiting, count = [], 0
    for number, words in enumerate(stretches, 1):
        waiting.append(words)
        count += len(words)
        if 2 * count < BATCH_WORDS and number < len(stretches):
            continue
        words = np.concatenate(waiting) if len(waiting) > 1 else words
        while len(words) > BATCH_WORDS:
            near = kinds_of(words[BATCH_WORDS + 1 - LONGEST_RECORD : BATCH_WORDS + 1])
            cut = BATCH_WORDS - int(((near != Kind.MORE) & (near != Kind.DETAIL))[::-1].argmax())
            yield words[:cut]
            words = words[cut:]
        yield words
        waiting, count = [], 0


def by_thread(words: Column, thread: int) -> list[Stretch]:
    """Split words that begin on `thread`."""
    switches = np.flatnonzero(kinds_of(words) == Kind.THREAD)
    threads = [thread, *(words[switches] & LOW_56).tolist()]
    bounds = zip(threads, pairwise([0, *switches, len(words)]), strict=True)
    return [Stretch(owner, words[start:end]) for owner, (start, end) in bounds if start < end]


def times_of(words: Column, kind: Kind, is_wanted: Callable[[Column, Column], Column]) -> Column:
    """Of the records whose site and payload are wanted, in a stretch that begins a chunk."""
    kinds = kinds_of(words)

    def latest(setters: Column, at: Column) -> Column:
        positions = np.flatnonzero(setters)
        return _latest(positions, np.append(0, words[positions]), at)

    at = np.flatnonzero(kinds == kind)
    selected = words[at]
    sites = (selected if kind == Kind.BEGIN else latest(_sets_site(kinds), at)) & LOW_24
    at = at[is_wanted(sites, selected & LOW_40)]
    return clock_time(latest(kinds == Kind.CLOCK, at)) | words[at] >> 40 & 0xFFFF


@dataclass
class Events:
    """One batch, in the log's own numbers. `op` columns count operators over all batches."""

    tables: dict[str, Columns]  # ops, accesses, allocs, frees, tags, and those of RECORDS
    earlier_end: tuple[int, int, bool] | None  # number, time and graph flag of an earlier operator


@dataclass
class ThreadDecoder:
    """Carries one thread's state from batch to batch."""

    clock: int = 0
    site: int = 0
    next_serial: int = 0
    open_op: int = -1

    def decode(self, words: Column, first_op: int) -> Events:
        # Padded, so that looking ahead is safe.
        kinds = np.append(kinds_of(words), np.zeros(LONGEST_RECORD, np.uint8))

        def find(kind: int, more: int = 0) -> Column:
            at = np.flatnonzero(kinds == kind)
            for ahead in range(1, more + 1):
                at = at[kinds[at + ahead] == Kind.MORE]
            return at

        clocks = find(Kind.CLOCK)
        clock_values = np.append(self.clock, clock_time(words[clocks]))
        self.clock = int(clock_values[-1])

        def times(at: Column, selected: Column) -> Column:
            return _latest(clocks, clock_values, at) | selected >> 40 & 0xFFFF

        # Each begin and each end changes which operator is open.
        edges = np.flatnonzero((kinds == Kind.BEGIN) | (kinds == Kind.END))
        edge_words = words[edges]
        edge_times = times(edges, edge_words)
        is_begin = kinds[edges] == Kind.BEGIN
        begin_edges = np.flatnonzero(is_begin)
        begin_words = edge_words[begin_edges]
        open_after = np.full(len(edges) + 1, -1, np.int32)
        open_after[0] = self.open_op
        open_after[begin_edges + 1] = np.arange(first_op, first_op + len(begin_edges))
        open_op = np.repeat(open_after, np.diff(edges, prepend=0, append=len(words)))
        following = np.minimum(begin_edges + 1, len(edges) - 1)
        ended = ~is_begin[following]
        tables = {}
        tables["ops"] = {
            "begin_ns": edge_times[begin_edges],
            "end_ns": np.where(ended, edge_times[following], NEVER),
            "name": begin_words >> 24 & 0xFFFF,
            "site": begin_words & LOW_24,
            "builds_graph": ended & (edge_words[following] & 1 == 1),
        }
        earlier_end = None
        if self.open_op >= 0 and len(edges) and not is_begin[0]:
            earlier_end = self.open_op, int(edge_times[0]), bool(edge_words[0] & 1)
        self.open_op = int(open_after[-1])

        setters = np.flatnonzero(_sets_site(kinds))
        site_values = np.append(self.site, words[setters] & LOW_24).astype(np.int32)
        site = np.repeat(site_values, np.diff(setters, prepend=0, append=len(words)))
        self.site = int(site_values[-1])

        at = np.flatnonzero((kinds >= Kind.ACCESS) & (kinds <= Kind.ACCESS + max(Role)))
        at = at[open_op[at] >= 0]  # its operator may have begun in a volume that was dropped
        selected, detail = words[at], _detail(words, kinds, at + 1)
        tables["accesses"] = {
            "op": open_op[at],
            "block": selected & LOW_40,
            "role": kinds[at] - np.uint8(Kind.ACCESS),
            "layout": selected >> 40 & 0xFFFF | detail >> 24 & 0xFFFF0000,
            "offset": detail & LOW_40,
        }

        at = find(Kind.ALLOC, more=1)
        selected, detail = words[at], _detail(words, kinds, at + 2)
        tables["allocs"] = {
            "serial": self._serials(words, find(Kind.SERIAL), at),
            "alloc_ns": times(at, selected),
            "size": selected & LOW_40,
            "address": (words[at + 1] & LOW_56).view(np.uint64),
            "site": site[at],
            "op": open_op[at],
            "device": detail & 0xFF,
            "origin": (detail >> 8 & 0x7F).astype(np.uint8),
            "stream": detail >> 40 & 0xFFFF,
        }

        at = find(Kind.FREE)
        selected = words[at]
        tables["frees"] = {
            "serial": selected & LOW_40,
            "time_ns": times(at, selected),
            "site": site[at],
        }

        at = find(Kind.TAG, more=1)
        more = words[at + 1] & LOW_56
        tables["tags"] = {
            "serial": words[at] & LOW_40,
            "category": more >> 28,
            "module": more & 2**28 - 1,
        }

        for kind, record in contract.RECORDS.items():
            at = find(kind, more=max(field.word for field in record.fields))
            context = {"time_ns": times(at, words[at]), "site": site[at], "op": open_op[at]}
            tables[record.table] = context | _fields(record, words, at)
        return Events(tables, earlier_end)

    def _serials(self, words: Column, resets: Column, allocs: Column) -> Column:
        """Allocations count up from the last SERIAL word."""
        before = np.searchsorted(allocs, resets)
        bases = np.append(self.next_serial, (words[resets] & LOW_40) - before)
        self.next_serial = int(bases[-1]) + len(allocs)
        return _latest(resets, bases, allocs) + np.arange(len(allocs))


def _fields(record: contract.Record, words: Column, at: Column) -> Columns:
    columns, used = {}, [0] * LONGEST_RECORD
    for name, word, bits, meaning in record.fields:
        values = words[at + word] >> used[word] & 2**bits - 1
        columns[name] = values.astype(np.uint32).view(np.float32) if meaning == "float" else values
        used[word] += bits
    return columns


def _sets_site(kinds: Column) -> Column:
    return (kinds == Kind.BEGIN) | (kinds == Kind.SITE)


def _latest(positions: Column, values: Column, at: Column) -> Column:
    """For each of `at`, the value set at the last of `positions` before it, or else `values[0]`."""
    return np.repeat(values, np.diff(np.searchsorted(at, positions), prepend=0, append=len(at)))


def _detail(words: Column, kinds: Column, at: Column) -> Column:
    """The optional DETAIL words at these positions, with 0 for those that are absent."""
    present = np.flatnonzero(kinds[at] == Kind.DETAIL)
    detail = np.zeros(len(at), np.int64)
    detail[present] = words[at[present]]
    return detail
