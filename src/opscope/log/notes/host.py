"""What the finer tracing of host memory found, once that memory was seen to grow."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from opscope.log.notes import SiteRef


@dataclass(frozen=True)
class Line:
    file: str
    line: int


@dataclass
class Use:
    """A place where the user's source mentions a holder."""

    file: str
    line: int
    # "assign", "add", "call" (of another method), "key" (one item is looked up), or "whole"
    how: str
    function: str = ""
    loop: int = 0  # the first line of the outermost loop around it, within its function
    method: str = ""  # that is called on it, or the function that it is given to


@dataclass
class HostHolder:
    """The containers at the end of one reference path, or a chain of objects of one type."""

    path: str  # "" if no name leads to it, as to a list that a comprehension is building
    items: int = 0
    added: int = 0  # items, since the last census
    numpy: int = 0  # the bytes that those hold in arrays
    python: int = 0  # and in Python's objects
    opaque: bool = False  # they hold an extension's objects, whose size cannot be told
    tensors: bool = False  # they hold tensors, whose size is not counted here
    via: str = "reference"  # as in a `holder` note, or "iterator", or "chain"
    bounded: bool = False
    weak: bool = False  # its keys or items are weak references
    keyed: bool = False  # it is a dict
    heavy_field: str = ""  # the key or attribute of an item that holds nearly all its bytes
    stores: list[Line] = field(default_factory=list)  # those that may add to it, likeliest first
    uses: list[Use] = field(default_factory=list)


@dataclass
class Arrays:
    """The live NumPy arrays from one site."""

    site: SiteRef
    bytes: int
    count: int


@dataclass
class Census:
    """What has grown since the last census."""

    KIND: ClassVar[str] = "host_census"
    since_ns: int
    holders: list[HostHolder]
    new_objects: int = 0  # how many more the collector tracks


@dataclass
class LargestArrays:
    """Written whenever NumPy holds a good deal more than it ever has."""

    KIND: ClassVar[str] = "host_arrays"
    arrays: list[Arrays]


@dataclass
class LineGrowth:
    file: str
    line: int
    growth: int  # over the times that it ran, less what it freed
    rises: int  # how many of those times there was more afterwards
    ran_operators: bool = False
    name: str = ""  # the variable that it adds to, or the object whose method it calls
    accumulates: bool = False  # it is the first of those
    uses: list[Use] = field(default_factory=list)  # of that name


@dataclass
class Lines:
    """The user's lines during which something grew or shrank, over a few steps."""

    KIND: ClassVar[str] = "host_lines"
    measure: str  # "items" of a holder, or bytes of "numpy", "python" or "native" memory
    path: str  # the holder's, for "items"
    lines: list[LineGrowth]
    arrays: list[Arrays] = field(default_factory=list)  # made meanwhile, and still live


@dataclass
class Copied:
    """A large container that a forked process inherited, and how much of it is now a copy."""

    KIND: ClassVar[str] = "host_copied"
    path: str
    items: int
    bytes: int
    private_share: float | None  # of its items' pages; None if the kernel does not tell
    stores: list[Line] = field(default_factory=list)
