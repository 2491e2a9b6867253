"""The tables of a stretch of one process's log, which can be thinned out and joined to others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from opscope.log.codes import Origin
from opscope.trace.model import NEVER, Accesses, Blocks, Ops, Segments, Trace
from opscope.trace.table import Column, T

_SLICE = 1 << 20


def compact(values: Column) -> Column:
    """A column whose values are all equal needs no memory."""
    is_constant = len(values) and (values == values[0]).all()
    return np.broadcast_to(values[0], len(values)) if is_constant else values


def concatenate(parts: Sequence[Column]) -> Column:
    """It keeps a compact column so, if it can."""
    parts = [part for part in parts if len(part)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    constant = next((part[0] for part in parts if part.strides == (0,)), None)
    distinct = (part[:1] if part.strides == (0,) else part for part in parts)
    if constant is not None and all((values == constant).all() for values in distinct):
        return np.broadcast_to(constant, sum(map(len, parts)))
    return np.concatenate(parts)


def stack(parts: Sequence[T]) -> T:
    names = parts[0].columns()
    return type(parts[0])(**{n: concatenate([getattr(part, n) for part in parts]) for n in names})


class Index:
    """Finds rows by a distinct key: by table for the recent, dense keys, and else by search."""

    def __init__(self, keys: Column) -> None:
        highest = int(keys.max(initial=0))
        self._base = max(highest - 2 * len(keys) - 2**16, -1)
        self._table = np.full(highest - self._base + 2, -1, np.int32)
        self._table[np.maximum(keys - self._base, 0)] = np.arange(len(keys), dtype=np.int32)
        self._table[0] = -1
        old = np.flatnonzero(keys <= self._base)
        self._old_rows = old[np.argsort(keys[old])]
        self._old_keys = keys[self._old_rows]

    def rows(self, keys: Column) -> Column:
        """-1 for a key that no row has."""
        found = np.empty(len(keys), np.int32)
        for start in range(0, len(keys), _SLICE):
            part, rows = keys[start : start + _SLICE], found[start : start + _SLICE]
            self._table.take(part - self._base, mode="clip", out=rows)
            if len(self._old_rows):
                old = np.flatnonzero(part <= self._base)
                at = np.searchsorted(self._old_keys[:-1], part[old])
                rows[old] = np.where(self._old_keys[at] == part[old], self._old_rows[at], -1)
        return found


@dataclass(eq=False)
class Span:
    """It has its own events, and also the blocks and the operators that were open when it began.

    Each block and operator has an id, which counts them through the whole log, so that it is the
    same in every span. Columns that refer to blocks or operators hold ids, and not rows.
    """

    begin_ns: int
    end_ns: int
    tables: dict[str, Any]  # by their names in a Trace. Segments are among the blocks.
    ids: dict[str, Column]  # of the rows of "ops" and of "blocks", which are in that order
    first_ids: dict[str, int]  # those below were there before it began
    after_gap: bool = False  # it does not go on from the span before it

    @property
    def ops(self) -> Ops:
        return self.tables["ops"]

    @property
    def blocks(self) -> Blocks:
        return self.tables["blocks"]

    @property
    def accesses(self) -> Accesses:
        return self.tables["accesses"]

    def is_carried(self, name: str) -> Column:
        """A mask of the blocks or the operators that were there before it began."""
        return self.ids[name] < self.first_ids[name]

    def take(self, **masks: Column) -> Span:
        """With only these rows of the tables that are named."""
        rows = {name: np.flatnonzero(mask) for name, mask in masks.items()}
        tables = {name: _take(self.tables[name], kept) for name, kept in rows.items()}
        ids = {name: own[rows.get(name, slice(None))] for name, own in self.ids.items()}
        return replace(self, tables=self.tables | tables, ids=ids)


def _take(table: T, rows: Column) -> T:
    return type(table)(**{name: _at(values, rows) for name, values in table.columns().items()})


def _at(values: Column, rows: Column) -> Column:
    return values[: len(rows)] if values.strides == (0,) else values[rows]


def as_of(span: Span, end_ns: int) -> Span:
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


def join(spans: Sequence[Span]) -> Span:
    """Of spans in order of time. Their tables are taken out of them, so that each is held once."""
    first = spans[0]
    if len(spans) == 1:
        return first
    tables, ids = {}, {}
    for name in list(first.tables):
        parts = [span.tables.pop(name) for span in spans]
        if name in first.ids:
            tables[name], ids[name] = _overlay(parts, [span.ids[name] for span in spans])
        else:
            tables[name] = stack(parts)
    return replace(first, end_ns=spans[-1].end_ns, tables=tables, ids=ids)


def _overlay(parts: list[T], ids: list[Column]) -> tuple[T, Column]:
    """One row an id, in order. Where several parts have it, the last knows most."""
    every = np.concatenate(ids)
    order = np.argsort(every, kind="stable")
    every = every[order]
    is_last = np.append(every[1:] != every[:-1], True)[: len(every)]
    rows = order[is_last]
    del order
    columns = {
        name: _at(concatenate([getattr(part, name) for part in parts]), rows)
        for name in parts[0].columns()
    }
    return type(parts[0])(**columns), every[is_last]


def fill(trace: Trace, span: Span) -> None:
    """Give `trace` the span's tables, with rows in place of ids."""
    reserved = span.blocks.origin >= Origin.SEGMENT
    if reserved.any():
        held = span.blocks.take(reserved)
        shared = {key: value for key, value in held.columns().items() if hasattr(Segments(), key)}
        trace.segments = Segments(**shared, expandable=held.origin == Origin.MAPPED_RANGE)
        span = span.take(blocks=~reserved)
    indexes = {name: Index(ids) for name, ids in span.ids.items()}
    for name, table in span.tables.items():
        rows = {
            spec.name: indexes[spec.metadata["refers"]].rows(getattr(table, spec.name))
            for spec in fields(table)
            if spec.metadata["refers"] in indexes
        }
        setattr(trace, name, replace(table, **rows))
    op = trace.accesses.op
    if (op[1:] < op[:-1]).any() or (op[:1] < 0).any():  # an operator went on into the next volume
        order = np.argsort(op, kind="stable")
        trace.accesses = trace.accesses.take(order[op[order] >= 0])
