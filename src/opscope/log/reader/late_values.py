"""Join the two records of a value on a device: its place in the run, and its later figures."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opscope.log.reader.spans import Span
from opscope.trace.model import Values

AWAITED, ARRIVED = 64, 128  # added to the role. Both records have one time, which no other has.
_FIGURES = ("hash", "norm", "mean", "nonfinite", *(f"projection_{k}" for k in range(4)))
_MOST_HELD_VALUES = 2**19  # more than can be on their way


def with_late_values(spans: Iterator[Span]) -> Iterator[Span]:
    """A span is held until its figures have come. A value whose figures never do is left out."""
    held: deque[Span] = deque()
    for span in spans:
        held.append(span)
        values: Values = span.tables["values"]
        if len(arrived := values.take(values.role == ARRIVED)):
            span.tables["values"] = values.take(values.role != ARRIVED)
            for earlier in held:
                earlier.tables["values"] = _filled(earlier.tables["values"], arrived)
        while held and not _is_waiting(held):
            yield _without_awaited(held.popleft())
    yield from map(_without_awaited, held)


def _is_waiting(held: deque[Span]) -> bool:
    first, *later = held
    events = sum(len(span.tables["values"]) + len(span.ops) for span in later)
    return events < _MOST_HELD_VALUES and bool((first.tables["values"].role >= AWAITED).any())


def _filled(values: Values, arrived: Values) -> Values:
    awaited = np.flatnonzero(values.role >= AWAITED)
    _, rows, sources = np.intersect1d(values.time_ns[awaited], arrived.time_ns, return_indices=True)
    columns = {name: np.array(getattr(values, name)) for name in (*_FIGURES, "role")}
    for name in _FIGURES:
        columns[name][awaited[rows]] = getattr(arrived, name)[sources]
    columns["role"][awaited[rows]] -= AWAITED
    return replace(values, **columns)


def _without_awaited(span: Span) -> Span:
    is_whole = span.tables["values"].role < AWAITED
    return span if is_whole.all() else span.take(values=is_whole)
