"""Name what holds the memory that was allocated before the recording, as it has no line."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from opscope.capture.engine import Block
from opscope.capture.holders.autograd import Autograd
from opscope.capture.holders.objects import TENSOR, Kind, array_field
from opscope.capture.holders.paths import ANY
from opscope.capture.holders.search import MANY_ITEMS, Search, collector_undisturbed
from opscope.capture.holders.source import Sources
from opscope.capture.session import Session
from opscope.common.units import format_bytes
from opscope.log.codes import HELD_BY, Origin

_MAX_HOLDERS, _MAX_ARRAY_HOLDERS = 100, 3
_LEAST_UNNAMED = 2**20  # bytes, and this share of all, for which the whole heap is searched
_LEAST_UNNAMED_SHARE = 0.02
_LEAST_IN_ARRAYS = 2**24  # bytes, for their holder to be named
_LONGEST_PATH = 24  # in references


def name_holders(session: Session) -> None:
    found = _Found(session.engine)
    types = (TENSOR, sys.modules["numpy"].ndarray) if "numpy" in sys.modules else (TENSOR,)
    with (
        collector_undisturbed(),
        session.muted(),
        Autograd(session.engine) as autograd,
        Search(autograd, Sources(), types, found.add) as search,
    ):
        search.walk_users_names()
        search.walk_other_frames()
        search.walk_long_containers([*found.blocks, *found.arrays])
        for walk_further in (
            lambda: search.walk_heap(found.is_lacking, found.lacks_much),
            lambda: search.walk_long_containers(list(found.blocks)),
            lambda: search.walk_the_rest(found.is_lacking),
        ):
            if found.lacks_much():
                walk_further()
        _tag_blocks(session, search, found.blocks)
        _note_arrays(session, search, found.arrays)


class _Found:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self.blocks: dict[int, Block] = {}  # by the address of the first tensor over each
        self.arrays: dict[int, int] = {}  # the bytes that each owns, by its address
        self._serials: set[int] = set()

    def _new_block(self, tensor: Any) -> Block | None:
        fields = self._engine.block_of(tensor)
        block = Block(*fields) if fields else None
        is_new = block and block.origin == Origin.EARLIER and block.serial not in self._serials
        return block if is_new else None

    def add(self, value: Any) -> None:
        if not issubclass(type(value), TENSOR):
            if array_field(value, "flags").owndata:
                self.arrays[id(value)] = array_field(value, "nbytes")
            return
        self._engine.tag(value, 0, 0, True)  # Python had no object for what a graph saved
        if block := self._new_block(value):
            self.blocks[id(value)] = block
            self._serials.add(block.serial)

    def is_lacking(self, value: Any) -> bool:
        return issubclass(type(value), TENSOR) and self._new_block(value) is not None

    def lacks_much(self) -> bool:
        live = map(Block._make, self._engine.live_blocks() or ())
        earlier = [block for block in live if block.origin == Origin.EARLIER]
        unnamed = sum(b.size for b in earlier if b.serial not in self._serials and not b.category)
        total = sum(block.size for block in earlier)
        return unnamed >= max(_LEAST_UNNAMED, _LEAST_UNNAMED_SHARE * total)


def _tag_blocks(session: Session, search: Search, blocks: dict[int, Block]) -> None:
    """A block gets its holder as its category. One that has a category gets it as its module."""
    held = defaultdict(list)
    for key, path in _paths(search, blocks):
        held[re.split(r"\.|\[| -> ", path)[0] if blocks[key].category else path].append(key)
    sizes = {name: sum(blocks[key].size for key in keys) for name, keys in held.items()}
    for rank, name in enumerate(sorted(held, key=sizes.__getitem__, reverse=True)):
        shown = name if rank < _MAX_HOLDERS else "other variables"
        for key in held[name]:
            block, tensor = blocks[key], search.walk.seen[key]
            if not block.category:
                session.engine.tag(tensor, session.files.label(HELD_BY + shown), 0, True)
            elif not block.module and rank < _MAX_HOLDERS:
                session.engine.tag(tensor, block.category, session.files.module(name, ""), True)


def _note_arrays(session: Session, search: Search, arrays: dict[int, int]) -> None:
    if sum(arrays.values()) < _LEAST_IN_ARRAYS:
        return
    sizes: dict[str, int] = defaultdict(int)
    for key, path in _paths(search, arrays):
        sizes[path] += arrays[key]
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_MAX_ARRAY_HOLDERS]
    if named := [f"{p} {format_bytes(sizes[p])}" for p in largest if sizes[p] >= _LEAST_IN_ARRAYS]:
        session.caveat(f"NumPy arrays from before count as native memory: {', '.join(named)}.")


def _paths(search: Search, keys: Collection[int]) -> Iterator[tuple[int, str]]:
    """The holder of each of these objects. It takes one visit to each object on their paths."""
    items = search.walk.tree(keys)
    pending = [(key, "", 0) for key in items[None]]
    while pending:
        key, name, depth = pending.pop()
        name = name or _name_of_all_below(search, key, len(items[key]), depth)
        if key in keys:
            yield key, name or _text(search, key)
        pending += ((item, name, depth + 1) for item in items[key])


def _name_of_all_below(search: Search, key: int, items: int, depth: int) -> str:
    """A path ends at a graph, at a container of many items, or some way down a linked list."""
    walk = search.walk
    if key in walk.under or depth >= _LONGEST_PATH:
        return _text(search, key)
    if items < MANY_ITEMS or walk.kind(walk.seen[key]) is not Kind.CONTAINER:
        return ""
    path, owner = _text(search, key), walk.holder_of(key)
    has_attributes = owner is not None and _text(search, owner) == path
    return "" if has_attributes else path + ANY


def _text(search: Search, key: int) -> str:
    """With no line beside it, `self` would say nothing."""
    path = search.path(key)
    return re.sub(r"^self\b", lambda _: path.root_class, path.text)
