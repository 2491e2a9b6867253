"""Align two long sequences of integers that are mostly alike.

An exact diff costs length times differences, and a change to a training step recurs in every step.
So equal stretches are skipped at array speed, the nearest point where both agree again ends each
difference, and only the short stretch between is diffed in full, once for all its recurrences.
"""

from __future__ import annotations

from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import pairwise

import numpy as np

from opscope.trace.table import Column

Run = tuple[int, int, int]  # its start in a, its start in b, and its length

_AGREEMENT, _LOOSE_AGREEMENT = 8, 2  # equal items in a row that end a difference
_NEAR = 64
_FULL_DIFF_CELLS = 250_000
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)
_MAX_WORK = 20_000_000  # roughly, tenths of a microsecond spent on differences not seen before


def align(
    a: Column, b: Column, a_cuts: Column, b_cuts: Column, loosely: bool = False
) -> tuple[Column, Column, bool]:
    """The positions of the matched items, and whether every difference was looked into.

    The cuts are positions known to correspond, such as the ends of steps. `loosely` also matches
    within a long stretch that differs every few items, as it does when autocast adds its casts.
    """
    aligner = _Aligner(loosely)
    a_edges, b_edges = [0, *a_cuts.tolist(), len(a)], [0, *b_cuts.tolist(), len(b)]
    parts = [
        aligner.piece(a[i:i_end], b[j:j_end])
        for (i, i_end), (j, j_end) in zip(pairwise(a_edges), pairwise(b_edges), strict=True)
    ]
    a_starts, b_starts, lengths = np.concatenate(parts).T
    runs = [len(part) for part in parts]
    a_starts = a_starts + np.repeat(a_edges[:-1], runs)
    b_starts = b_starts + np.repeat(b_edges[:-1], runs)
    before = np.cumsum(lengths) - lengths
    ramp = np.arange(lengths.sum(), dtype=np.int32)
    return (
        ramp + np.repeat((a_starts - before).astype(np.int32), lengths),
        ramp + np.repeat((b_starts - before).astype(np.int32), lengths),
        not aligner.gave_up,
    )


class _Aligner:
    def __init__(self, loosely: bool) -> None:
        self._loosely = loosely
        self._pieces: dict[tuple[int, int], Column] = {}
        self._gaps: dict[tuple[bytes, bytes, int], tuple[int, int, list[Run]]] = {}
        self._work = 0
        self.gave_up = False

    def piece(self, a: Column, b: Column) -> Column:
        key = hash(a.tobytes()), hash(b.tobytes())
        if key not in self._pieces:
            runs = list(self._runs(a, b, _AGREEMENT))
            self._pieces[key] = np.array(runs, np.int64).reshape(-1, 3)
        return self._pieces[key]

    def _runs(self, a: Column, b: Column, agreement: int) -> Iterator[Run]:
        i = j = 0
        while True:
            same = _common_prefix(a[i:], b[j:])
            yield i, j, same
            i, j = i + same, j + same
            if i == len(a) or j == len(b):
                return
            if self._work > _MAX_WORK:
                self.gave_up = True
                return
            skip_a, skip_b, inside = self._gap(a[i:], b[j:], agreement)
            yield from ((i + x, j + y, length) for x, y, length in inside)
            i, j = i + skip_a, j + skip_b

    def _gap(self, a: Column, b: Column, agreement: int) -> tuple[int, int, list[Run]]:
        """How far the difference at the start of each goes, and the short matches within it."""
        window = _NEAR
        while True:
            key = a[: window + agreement].tobytes(), b[: window + agreement].tobytes(), agreement
            if key in self._gaps:
                return self._gaps[key]
            whole = window >= max(len(a), len(b))
            self._work += 2 * (min(window, len(a)) + min(window, len(b)))
            i, j = _nearest_agreement(a, b, window, agreement) or (len(a), len(b))
            if whole or i + j <= window:  # else a nearer one may lie just outside the window
                break
            window *= 4
        inside: list[Run] = []
        if 0 < i * j <= _FULL_DIFF_CELLS:
            matcher = SequenceMatcher(None, a[:i].tolist(), b[:j].tolist(), autojunk=False)
            inside = list(matcher.get_matching_blocks()[:-1])
            self._work += i * j
        elif i * j and self._loosely and agreement > _LOOSE_AGREEMENT:
            inside = list(self._runs(a[:i], b[:j], _LOOSE_AGREEMENT))
        self._work += 2000
        self._gaps[key] = i, j, inside
        return i, j, inside


def _common_prefix(a: Column, b: Column) -> int:
    length, done, stride = min(len(a), len(b)), 0, 256
    while done < length:
        end = min(done + stride, length)
        differs = a[done:end] != b[done:end]
        if differs[first := int(differs.argmax())]:
            return done + first
        done, stride = end, stride * 4
    return length


def _nearest_agreement(a: Column, b: Column, window: int, agreement: int) -> tuple[int, int] | None:
    hashes = _hashes(a, window, agreement), _hashes(b, window, agreement)
    _, i, j = np.intersect1d(*hashes, return_indices=True)
    if not len(i):
        return None
    best = (i + j).argmin()
    return int(i[best]), int(j[best])


def _hashes(values: Column, window: int, agreement: int) -> Column:
    """One for the few items from each position on. Two sequences also agree where both end."""
    count = min(window, len(values)) + 1
    padded = np.zeros(count + agreement - 1, np.uint64)
    head = values[: len(padded)]
    padded[: len(head)] = head + 1
    hashes = np.zeros(count, np.uint64)
    for shift in range(agreement):
        hashes = (hashes + padded[shift : shift + count]) * _HASH_FACTOR
    return hashes
