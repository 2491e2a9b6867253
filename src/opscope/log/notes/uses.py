"""What a program does with memory outside its operators, and what its source says it may do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from opscope.log.notes import SiteRef

COLLECTOR_SCOPE = "(collector)"  # the scope of whatever the garbage collector frees


@dataclass
class Saved:
    """`torch.save` or pickle read a block."""

    KIND: ClassVar[str] = "saved"
    serial: int


@dataclass
class OftenSaved:
    """From now on, blocks from the note's site are saved without a note each."""

    KIND: ClassVar[str] = "often_saved"


@dataclass
class Escaped:
    """A block's pointer left torch. capture/native/escapes.h writes these.

    For each pair of sites, the first 16 blocks are noted, and then one at each doubling.
    """

    KIND: ClassVar[str] = "escaped"
    serial: int
    allocation_site: SiteRef
    through: str  # torch's function: "data_ptr", "numpy", "_to_dlpack" and so on
    count: int  # of the escapes that the two sites have had, with this one


@dataclass
class SourceFile:
    """One of the user's files, line for line, without its comments, strings and numbers."""

    KIND: ClassVar[str] = "source"
    file: str
    text: str
    cell: bool = False  # a notebook's, whose variables any later cell may use


@dataclass
class AllSources:
    """The recording has every module of the user's that the process had imported when it ended."""

    KIND: ClassVar[str] = "all_sources"
