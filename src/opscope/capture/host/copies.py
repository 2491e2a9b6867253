"""Find the large Python containers that a forked process is copying from its parent.

Reading an object writes to its reference count, and so gives the reader a copy of its whole page.
"""

from __future__ import annotations

import sys
from typing import Any

from opscope.capture.holders import find_holders
from opscope.capture.host import sizes, system
from opscope.capture.host.sizes import Sizer
from opscope.capture.host.uses import Uses
from opscope.capture.session import Session
from opscope.log.host import Sample
from opscope.log.notes.host import Copied, Line

_LEAST_COPIED = 16 * 2**20  # any worker copies some of Python's and torch's own objects
_LEAST_ITEMS, _LEAST_BYTES = 5000, 4 * 2**20
_SAMPLED_PAGES = 400
_CONTAINERS = (list, dict, set)


class Copies:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._engine: Any = session.engine
        self._anonymous_at_fork: int | None = None
        self._due = _LEAST_COPIED
        self._found = True  # at the last search, or there was none yet

    def on_check(self, sample: Sample, last: bool) -> None:
        if self._anonymous_at_fork is None:
            self._anonymous_at_fork = sample.anonymous - sample.private
        copied = sample.private - (sample.anonymous - self._anonymous_at_fork)
        if sample.private < 0 or not self._found:
            return
        if copied >= self._due or (last and copied >= _LEAST_COPIED):
            self._due = copied * 3 // 2
            self._search()

    def _search(self) -> None:
        found = find_holders(self._session, _CONTAINERS, _is_long)
        notes = [self._weigh(note.path, containers) for note, containers in found]
        notes = [note for note in notes if note.bytes >= _LEAST_BYTES]
        self._found = bool(notes)
        for note in sorted(notes, key=lambda note: -note.bytes)[:4]:
            uses = Uses().of_path(note.path)
            note.stores = [Line(use.file, use.line) for use in uses if use.how in ("assign", "add")]
            self._session.write_note(note, site=0)

    def _weigh(self, path: str, containers: list[Any]) -> Copied:
        note = Copied(path, 0, 0, None)
        addresses: list[int] = []
        sizer = Sizer(self._engine, containers)
        for container in containers[:64]:
            items = sizes.base_of(container).__len__(container)
            stride = items * len(containers[:64]) // _SAMPLED_PAGES | 1
            addresses += self._engine.item_addresses(container, stride)
            note.items += items
            note.bytes += int(items * sizer.of_typical(sizes.newest_items(container, 65)).python)
        private = system.count_private_pages(addresses)
        if addresses and private is not None:
            note.private_share = private / len(addresses)
        return note


def _is_long(container: Any) -> bool:
    length = sizes.base_of(container).__len__(container)
    return length >= _LEAST_ITEMS and container is not sys.modules
