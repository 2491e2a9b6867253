"""Notices memory that grows, as native/growth.h does for the native engine."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from enum import IntEnum

from opscope.capture.engine import Block

_FIRST_SCAN = 4  # live blocks of one site
_LARGER_BLOCKS = 6  # records for the size of a site's blocks
_FIRST_LOOP = 5  # frees of one site's blocks, which show a loop: sites nearly due are scanned


class Signal(IntEnum):
    """What rises at a site. A scan is due each time that it passes a further threshold."""

    COUNT = 0  # its live blocks; the native engine counts how often they set a record
    DEPTH = 1  # how often it made a deeper autograd graph than before; Python cannot see this
    SIZE = 2  # how often it made its largest block so far, beside an older one


def _due_after(count: int) -> int:
    return _FIRST_SCAN if not count else 2 * count - 1 if count < 25 else 4 * count


class Growth:
    def __init__(self, scan: Callable[[], None]) -> None:
        self._scan, self._wanted = scan, False
        self._live: Counter[int] = Counter()
        self._scanned: Counter[int] = Counter()
        self._largest: Counter[int] = Counter()
        self._larger_blocks: Counter[int] = Counter()
        self._enlarged: list[int] = []
        self._frees: Counter[int] = Counter()
        self._loop_due = _FIRST_LOOP

    def on_allocation(self, block: Block) -> None:
        if not (site := block.site):
            return
        self._live[site] += 1
        self._wanted |= self._live[site] == _due_after(self._scanned[site])
        if block.size > self._largest[site]:
            self._largest[site] = block.size
            if self._live[site] > 1:
                self._larger_blocks[site] += 1
                if self._larger_blocks[site] == _LARGER_BLOCKS:
                    self._enlarged.append(site)
                    self._wanted = True

    def on_free(self, block: Block) -> None:
        if self._live[site := block.site]:
            self._live[site] -= 1
            self._frees[site] += 1
            if self._frees[site] == self._loop_due:
                self._loop_due *= 2
                self._wanted = True

    def after_operator(self) -> None:
        if self._wanted:
            self._wanted = False
            self._scan()

    def take(self) -> list[tuple[int, int, int]]:
        """The site, signal and count of all that is due, or nearly so."""
        rows = [(site, int(Signal.SIZE), _LARGER_BLOCKS) for site in self._enlarged]
        self._enlarged = []
        for site, count in list(self._live.items()):
            due = _due_after(self._scanned[site])
            if count >= due - due // 4:
                rows.append((site, Signal.COUNT, count))
                self._scanned[site] = max(count, due)
        return rows
