"""Reads a volume of events while it is being written, each word once.

Every thread fills a chunk of its own, so a volume grows in several places: wherever there are
zeros, and at its end.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np

from opscope.log.contract import Kind
from opscope.log.reader.words import BATCH_WORDS, Events, ThreadDecoder, by_thread, kinds_of
from opscope.trace.table import Column

_ENDLESS = 2**60
_SMALLEST_CHUNK = 512  # words
_LONGEST_ALLOC = 3


@dataclass
class _Gap:
    """Words that were unwritten at the last look, and the state in which they will go on."""

    start: int
    end: int = _ENDLESS
    thread: int = 0
    decoders: dict[int, ThreadDecoder] = field(default_factory=lambda: defaultdict(ThreadDecoder))


class Tail:
    def __init__(self, volume: Path) -> None:
        self._volume = volume
        self._gaps = [_Gap(0)]

    def read(self, ended: bool) -> Iterator[tuple[int, Events]]:
        """The new events, with their thread. Even those of one thread may come out of order."""
        last_gaps = {gap.thread: gap.start for gap in self._gaps}
        gaps = []
        with open(self._volume, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size // 8
            for gap in self._gaps:
                # Its thread had moved on before this look, and no other chunk fits in it.
                spent = gap.start < last_gaps[gap.thread] and gap.end - gap.start < _SMALLEST_CHUNK
                pieces = [gap]
                for piece, words in _scan(file, pieces, min(gap.end, size), ended):
                    yield from _decode(piece, words)
                gaps += [] if spent else pieces
        self._gaps = gaps


def _scan(
    file: BinaryIO, gaps: list[_Gap], stop: int, ended: bool
) -> Iterator[tuple[_Gap, Column]]:
    """What has been written into the one gap in `gaps`. Each chunk found in it adds another."""
    position = gaps[0].start
    while len(words := _read(file, position, min(stop - position, BATCH_WORDS))):
        blank = words == 0
        after_blank = np.append(gaps[-1].start < position, blank[:-1])
        chunks = np.flatnonzero((kinds_of(words) == Kind.THREAD) & after_blank).tolist()
        for number, (begin, end) in enumerate(pairwise([0, *chunks, len(words)])):
            if number:
                gaps.append(_Gap(position + begin, gaps[-1].end))
                gaps[-2].end = position + begin
            gap = gaps[-1]
            # Words after a zero were written during the read, or belong to an unfinished record.
            length = int(np.append(blank[begin:end], True).argmax())
            if length and gap.start == position + begin:
                written = _whole_records(file, gap.start, words[begin : begin + length], ended)
                gap.start += len(written)
                if len(written):
                    yield gap, written
        position = max(position + len(words), gaps[-1].start)


def _whole_records(file: BinaryIO, start: int, words: Column, ended: bool) -> Column:
    """The read may have cut a last allocation short of the word that names its device."""
    last = np.flatnonzero(kinds_of(words[1 - _LONGEST_ALLOC :]) == Kind.ALLOC)
    if not len(last):
        return words
    at = max(len(words) + 1 - _LONGEST_ALLOC, 0) + int(last[-1])
    record = _read(file, start + at, _LONGEST_ALLOC)
    if len(record) < _LONGEST_ALLOC and not ended:
        return words[:at]
    length = _LONGEST_ALLOC - (Kind.DETAIL not in kinds_of(record))
    return np.append(words[:at], record[:length])


def _read(file: BinaryIO, start: int, count: int) -> Column:
    file.seek(8 * start)
    data = file.read(8 * max(count, 0))
    return np.frombuffer(data, "<i8", len(data) // 8)


def _decode(gap: _Gap, words: Column) -> Iterator[tuple[int, Events]]:
    parts, gap.thread = by_thread(words, gap.thread)
    for thread, own in parts:
        decoder = gap.decoders[thread]
        decoder.open_op = 0  # so that it gives the end of an operator from another chunk
        yield thread, decoder.decode(own, 0)
