"""A model of PyTorch's caching allocator, which says how much it reserves for some requests.

It follows the default settings of CUDA's allocator: sizes are rounded, small and large requests
have pools of their own on each stream, and the best-fitting free range is split.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

_MIB = 2**20
ROUNDING = 512
_LARGEST_SMALL = _MIB
_SMALL_SEGMENT, _MEDIUM_SEGMENT = 2 * _MIB, 20 * _MIB  # also the pages of expandable segments
_SMALLEST_LARGE = 10 * _MIB  # from here on, a request gets a segment of its own size


def segment_size(request: int) -> int:
    """What the allocator asks the driver for, when no free range is large enough."""
    if request <= _LARGEST_SMALL:
        return _SMALL_SEGMENT
    return _MEDIUM_SEGMENT if request < _SMALLEST_LARGE else _round_up(request, _SMALL_SEGMENT)


@dataclass(eq=False)
class _Pool:
    small: bool
    free: list[tuple[int, int]] = field(default_factory=list)  # (size, address), sorted
    starts: dict[int, int] = field(default_factory=dict)  # of the free ranges, with their sizes
    ends: dict[int, int] = field(default_factory=dict)  # of the same, with their addresses
    segments: dict[int, int] = field(default_factory=dict)  # sizes, by address

    def add(self, address: int, size: int) -> None:
        if address in self.ends:
            address, size = self.ends[address], size + self.take(self.ends[address])
        if address + size in self.starts:
            size += self.take(address + size)
        self.starts[address], self.ends[address + size] = size, address
        insort(self.free, (size, address))

    def take(self, address: int) -> int:
        size = self.starts.pop(address)
        del self.ends[address + size], self.free[bisect_left(self.free, (size, address))]
        return size

    @property
    def page(self) -> int:
        return _SMALL_SEGMENT if self.small else _MEDIUM_SEGMENT


class Allocator:
    def __init__(self, expandable: bool = False, limit: int | None = None) -> None:
        """At the `limit`, it gives its unused memory back before it asks for more."""
        self.peak = 0  # above the limit if a request would have failed
        self._reserved, self._expandable, self._limit = 0, expandable, limit
        self._pools: dict[tuple[int, bool], _Pool] = {}
        self._live: dict[int, tuple[_Pool, int, int]] = {}
        self._next_address = 0
        self._unmapped: dict[_Pool, set[int]] = defaultdict(set)  # pages that were given back

    def replay(self, events: Iterable[tuple[int, bool, int, int]]) -> int:
        """Each event is a block's number, whether it is freed, its size and its stream."""
        for block, is_free, size, stream in events:
            if not is_free and size:
                self._allocate(block, _round_up(size, ROUNDING), stream)
            elif block in self._live:
                pool, address, held = self._live.pop(block)
                pool.add(address, held)
        return self.peak

    def _allocate(self, block: int, size: int, stream: int) -> None:
        small = size <= _LARGEST_SMALL
        if (stream, small) not in self._pools:
            self._pools[stream, small] = _Pool(small)
        pool = self._pools[stream, small]
        address = self._expand(pool, size) if self._expandable else self._find(pool, size)
        held = pool.take(address)
        if held - size >= (ROUNDING if small or self._expandable else _LARGEST_SMALL + 1):
            pool.add(address + size, held - size)
            held = size
        self._live[block] = pool, address, held

    def _find(self, pool: _Pool, size: int) -> int:
        best = bisect_left(pool.free, (size, 0))
        if best < len(pool.free):
            return pool.free[best][1]
        length = segment_size(size)
        if self._exceeds(length):
            self._release_segments()
        self._reserve(length)
        address = self._new_address(length)
        pool.segments[address] = length
        pool.add(address, length)
        return address

    def _expand(self, pool: _Pool, size: int) -> int:
        """The pool has one segment. Its end, which can grow, is the last choice."""
        if not pool.segments:
            pool.segments[self._new_address(2**50)] = 0
        ((base, length),) = pool.segments.items()
        last = pool.ends.get(base + length, base + length)
        at = bisect_left(pool.free, (size, 0))
        address = next((start for _, start in pool.free[at : at + 2] if start != last), last)
        unmapped = self._unmapped[pool]
        if (more := _round_up(address + size - base - length, pool.page)) > 0:
            unmapped.update(range(length // pool.page, (length + more) // pool.page))
            pool.segments[base] += more
            pool.add(base + length, more)
        if unmapped:
            pages = range((address - base) // pool.page, -((base - address - size) // pool.page))
            if self._exceeds(len(unmapped.intersection(pages)) * pool.page):
                self._unmap_pages()
            self._reserve(len(unmapped.intersection(pages)) * pool.page)
            unmapped.difference_update(pages)
        return address

    def _exceeds(self, more: int) -> bool:
        return self._limit is not None and self._reserved + more > self._limit

    def _reserve(self, more: int) -> None:
        self._reserved += more
        self.peak = max(self.peak, self._reserved)

    def _new_address(self, length: int) -> int:
        address = self._next_address
        self._next_address += length + ROUNDING  # apart, so that free ranges never join across
        return address

    def _release_segments(self) -> None:
        for pool in self._pools.values():
            for address in [a for a, size in pool.segments.items() if pool.starts.get(a) == size]:
                self._reserved -= pool.take(address)
                del pool.segments[address]

    def _unmap_pages(self) -> None:
        for pool in self._pools.values():
            (base,), unmapped = pool.segments, self._unmapped[pool]
            before = len(unmapped)
            for size, address in pool.free:
                first = _round_up(address - base, pool.page) // pool.page
                unmapped.update(range(first, (address + size - base) // pool.page))
            self._reserved -= (len(unmapped) - before) * pool.page


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
