"""Decodes event words, a batch at a time, with no loop over events."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opscope.log.codes import Role
from opscope.log.contract import LOW_40, LOW_56, Kind
from opscope.trace.model import NEVER
from opscope.trace.table import Column

BATCH_WORDS = 1 << 17  # small enough to stay in the processor's cache

Columns = dict[str, Column]


def kinds_of(words: Column) -> Column:
    return np.ascontiguousarray(words.view(np.uint8)[7::8])


def batches(volume: Path) -> Iterator[Column]:
    """The file's words, cut between records."""
    with open(volume, "rb") as stream:
        while len(data := stream.read(8 * BATCH_WORDS)) >= 8:
            words = np.frombuffer(data, "<i8", len(data) // 8)
            if len(words) == BATCH_WORDS:
                starts = ~np.isin(kinds_of(words[-4:]), (Kind.MORE, Kind.DETAIL))
                held_back = int(starts[::-1].argmax()) + 1
                stream.seek(-8 * held_back, 1)
                words = words[:-held_back]
            yield words


def by_thread(words: Column, thread: int) -> tuple[list[tuple[int, Column]], int]:
    """Split words that begin on `thread`. Gives each thread's words, and the thread at the end."""
    switches = np.flatnonzero(kinds_of(words) == Kind.THREAD)
    threads = np.append(thread, words[switches] & LOW_56)
    if (threads == thread).all():
        return [(thread, words)], thread
    owners = np.repeat(threads, np.diff(switches, prepend=0, append=len(words)))
    return [(int(t), words[owners == t]) for t in np.unique(threads)], int(threads[-1])


@dataclass
class Events:
    """One batch, in the log's own numbers. `op` columns count operators over all batches."""

    ops: Columns
    earlier_end: tuple[int, int, bool] | None  # row, time and graph flag of an earlier batch's op
    accesses: Columns
    allocs: Columns
    frees: Columns
    marks: Columns
    tags: Columns
    damaged: bool


@dataclass
class ThreadDecoder:
    """Carries one thread's state from batch to batch."""

    clock: int = 0
    site: int = 0
    next_serial: int = 0
    open_op: int = -1

    def decode(self, words: Column, first_op: int) -> Events:
        kinds = np.append(kinds_of(words), np.zeros(2, np.uint8))  # so that lookahead is safe

        def find(kind: int) -> Column:
            return np.flatnonzero(kinds == kind)

        clocks = find(Kind.CLOCK)
        clock_values = np.append(self.clock, (words[clocks] & 2**46 - 1) << 16)
        self.clock = int(clock_values[-1])

        def times(at: Column, selected: Column) -> Column:
            return _latest(clocks, clock_values, at) | selected >> 40 & 0xFFFF

        # Each begin and each end changes which operator is open.
        edges = np.flatnonzero((kinds == Kind.BEGIN) | (kinds == Kind.END))
        edge_words = words[edges]
        edge_times = times(edges, edge_words)
        is_begin = kinds[edges] == Kind.BEGIN
        begin_edges = np.flatnonzero(is_begin)
        begins, begin_words = edges[begin_edges], edge_words[begin_edges]
        open_after = np.full(len(edges) + 1, -1, np.int32)
        open_after[0] = self.open_op
        open_after[begin_edges + 1] = np.arange(first_op, first_op + len(begins))
        open_op = np.repeat(open_after, np.diff(edges, prepend=0, append=len(words)))
        following = np.minimum(begin_edges + 1, len(edges) - 1)
        ended = ~is_begin[following]
        ops = {
            "begin_ns": edge_times[begin_edges],
            "end_ns": np.where(ended, edge_times[following], NEVER),
            "name": begin_words >> 24 & 0xFFFF,
            "site": begin_words & 0xFFFFFF,
            "builds_graph": ended & (edge_words[following] & 1 == 1),
        }
        earlier_end = None
        if self.open_op >= 0 and len(edges) and not is_begin[0]:
            earlier_end = self.open_op, int(edge_times[0]), bool(edge_words[0] & 1)
        self.open_op = int(open_after[-1])

        setters = np.flatnonzero((kinds == Kind.BEGIN) | (kinds == Kind.SITE))
        site_values = np.append(self.site, words[setters] & 0xFFFFFF).astype(np.int32)
        site = np.repeat(site_values, np.diff(setters, prepend=0, append=len(words)))
        self.site = int(site_values[-1])

        at = np.flatnonzero((kinds >= Kind.ACCESS) & (kinds <= Kind.ACCESS + max(Role)))
        at = at[open_op[at] >= 0]  # its operator may have begun in a volume that was dropped
        selected, detail = words[at], _detail(words, kinds, at + 1)
        accesses = {
            "op": open_op[at],
            "serial": selected & LOW_40,
            "role": kinds[at] - np.uint8(Kind.ACCESS),
            "layout": selected >> 40 & 0xFFFF | detail >> 24 & 0xFFFF0000,
            "offset": detail & LOW_40,
        }

        at = find(Kind.ALLOC)
        serials, whole = self._serials(words, find(Kind.SERIAL), at), kinds[at + 1] == Kind.MORE
        at, serials = at[whole], serials[whole]
        selected, detail = words[at], _detail(words, kinds, at + 2)
        allocs = {
            "serial": serials,
            "alloc_ns": times(at, selected),
            "size": selected & LOW_40,
            "address": words[at + 1] & LOW_56,
            "site": site[at],
            "op": open_op[at],
            "device": detail & 0xFF,
            "origin": detail >> 8 & 0x7F,
            "stream": detail >> 40 & 0xFFFF,
        }

        at = find(Kind.FREE)
        selected = words[at]
        frees = {"serial": selected & LOW_40, "time_ns": times(at, selected), "site": site[at]}

        at = find(Kind.MARK)
        marks = {"time_ns": times(at, words[at]), "name": words[at] & LOW_40}

        at = find(Kind.TAG)
        at = at[kinds[at + 1] == Kind.MORE]
        more = words[at + 1] & LOW_56
        tags = {"serial": words[at] & LOW_40, "category": more >> 28, "module": more & 2**28 - 1}

        unknown = (kinds > Kind.TAG) & (kinds < Kind.ACCESS) & (kinds | 1 != Kind.DETAIL)
        damaged = bool(unknown.any() or kinds.max() > Kind.ACCESS + max(Role) or not whole.all())
        return Events(ops, earlier_end, accesses, allocs, frees, marks, tags, damaged)

    def _serials(self, words: Column, resets: Column, allocs: Column) -> Column:
        """Allocations count up from the last SERIAL word."""
        before = np.searchsorted(allocs, resets)
        bases = np.append(self.next_serial, (words[resets] & LOW_40) - before)
        self.next_serial = int(bases[-1]) + len(allocs)
        return _latest(resets, bases, allocs) + np.arange(len(allocs))


def _latest(positions: Column, values: Column, at: Column) -> Column:
    """For each of `at`, the value set at the last of `positions` before it, or else `values[0]`."""
    return np.repeat(values, np.diff(np.searchsorted(at, positions), prepend=0, append=len(at)))


def _detail(words: Column, kinds: Column, at: Column) -> Column:
    """The optional DETAIL words at these positions, with 0 for those that are absent."""
    present = np.flatnonzero(kinds[at] == Kind.DETAIL)
    detail = np.zeros(len(at), np.int64)
    detail[present] = words[at[present]]
    return detail
