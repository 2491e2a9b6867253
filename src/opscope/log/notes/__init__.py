"""Typed notes: facts that only the running process can gather, and that are too rare for events.

A note is a dataclass with a `KIND`. The recorder logs one with `Session.write_note`, and an
analysis reads them back, validated, with `opscope.trace.notes.notes_of`. Each area declares its
notes in a module of this package, with the standard library only.

- A field holds JSON's types, tuples or other dataclasses. One that is added later needs a default,
  so that older recordings still open. `__post_init__` may raise ValueError to reject a note.
- A field named `site` or `*_site`, at any depth, is a `SiteRef`.
- A field named `serial` or `serials` names blocks, which a folded trace then keeps.
"""

from __future__ import annotations

from typing import Any, ClassVar, Protocol, TypeAlias

SiteRef: TypeAlias = Any  # written as the engine's number for a site, and read back as a `Site`


class Note(Protocol):
    KIND: ClassVar[str]


def require_counts(*numbers: int) -> None:
    """For `__post_init__`: a damaged note must not overflow a column."""
    if not all(0 <= number < 2**62 for number in numbers):
        raise ValueError("a number is out of range")
