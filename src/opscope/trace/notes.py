"""Read a trace's notes as the types that `opscope.log.notes` declares."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from opscope.log.notes import Note
from opscope.trace.model import Trace

N = TypeVar("N", bound=Note)


@dataclass
class Logged(Generic[N]):
    """A note, with when and where it was written."""

    data: N
    time_ns: int
    process: int
    site: int


def notes_of(trace: Trace, kind: type[N], process: int | None = None) -> list[Logged[N]]:
    """In the order in which each process wrote them. One that does not fit its type is left out."""
    found = []
    for note in trace.notes:
        if note.kind == kind.KIND and process in (None, note.process):
            try:
                data = msgspec.convert(note.data, kind)
            except msgspec.ValidationError:
                continue
            found.append(Logged(data, note.time_ns, note.process, note.site))
    return found
