"""Reads the sound words of a volume of events, each once, while it is written or afterwards."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import BinaryIO

import numpy as np

from opscope.log import contract
from opscope.log.codes import Role
from opscope.log.contract import LONGEST_RECORD, LOW_24, Kind
from opscope.log.reader.words import Stretch, by_thread, kinds_of
from opscope.trace.table import Column

_HEADER = 2  # the words of a chunk before its events
_LONGEST_ALLOC = 3

LIVE_ROW = np.dtype(
    [
        *((name, "<i8") for name in ("serial", "address", "size", "alloc_ns")),
        *((name, "<u4") for name in ("site", "category", "module")),
        *(("device", "u1"), ("origin", "u1"), ("stream", "<u2")),
    ]
)
THREAD_ROW = np.dtype([(name, "<i8") for name in ("thread", "begin_ns", "end_ns", "op_and_site")])


class DamageError(Exception):
    """The message says what is wrong with a file, as in "is cut"."""


def checksum(words: Column, seed: int) -> int:
    """`contract.checksum`, without a loop. Each word adds to every running total from its own."""
    values = words.view(np.uint64)
    mixed = values >> np.uint64(32)
    mixed ^= values
    weights = _descending(len(words).bit_length())[-len(words) :][: len(words)]
    total, weighted = int(mixed.sum()), int(np.einsum("i,i", mixed, weights))
    return contract.mix_sums(seed + total, (len(words) + 1) * seed + weighted)


@cache
def _descending(bits: int) -> Column:
    return np.arange(2**bits, 0, -1, dtype=np.uint64)


def read_live(folder: Path, number: int, version: int) -> tuple[Column, Column]:
    """The blocks that were live when a volume began, and each thread's last operator."""
    data = (folder / f"{contract.LIVE}.{number}").read_bytes()
    if version == 1:
        if len(data) % LIVE_ROW.itemsize:
            raise DamageError("is cut")
        return np.frombuffer(data, LIVE_ROW), np.zeros(0, THREAD_ROW)
    words = np.frombuffer(data, "<i8", len(data) // 8)
    if len(words) < 2 or len(data) % 8 or checksum(words[1:], number) != words[0]:
        raise DamageError("is cut or damaged")
    blocks = np.frombuffer(data, LIVE_ROW, int(words[1]), 16)
    return blocks, np.frombuffer(data[16 + blocks.nbytes :], THREAD_ROW)


class Volume:
    """Every thread fills a chunk of its own, so a volume grows in several places at once."""

    def __init__(self, folder: Path, number: int) -> None:
        self.number, self.path = number, folder / f"{contract.EVENTS}.{number}"
        self.damage = ""  # what the latest `read` stopped at
        self._starts = [0]  # of each chunk, and then of what follows the last, in words
        self._ended = False
        self._taken: dict[int, tuple[int, int]] = {}  # by chunk: the words given out, their thread
        self._sealed: set[int] = set()

    def find_chunks(self) -> None:
        """A thread has finished with its earlier chunks by the time that a later one is found."""
        self._starts, self._ended = [0], False
        with open(self.path, "rb", buffering=0) as file:
            while len(header := _read(file, self._starts[-1], 1)):
                index, size = divmod(int(header[0]), LOW_24 + 1)
                if index != Kind.CHUNK << 32 | len(self._starts) - 1 or size == 1:
                    break
                if not size:
                    self._ended = file.seek(0, 2) == 8 * (self._starts[-1] + 1)
                    break
                self._starts.append(self._starts[-1] + size)

    def read(self, running: bool, closed: bool, is_last: bool) -> list[Stretch]:
        """The new words of each chunk, up to the first damage. In a `closed` log all are sealed."""
        stretches, index = [], 0
        with open(self.path, "rb", buffering=0) as file:
            try:
                for index in range(len(self._starts) - 1):
                    if index not in self._sealed:
                        words = self._read_chunk(file, index, running, closed)
                        taken, thread = self._taken.get(index, (0, 0))
                        if new := by_thread(words[taken:], thread):
                            self._taken[index] = len(words), new[-1].thread
                            stretches += new
                index, end = -1, self._starts[-1]
                # A process that is killed as it takes a chunk leaves only zeros there.
                unfinished = not running and not self._ended
                if unfinished and (closed or not is_last or _read(file, end, 2**24).any()):
                    raise DamageError
            except DamageError:
                self.damage = f"is cut or damaged from byte {8 * self._starts[index]:,}"
        return stretches

    def _read_chunk(self, file: BinaryIO, index: int, running: bool, closed: bool) -> Column:
        start, end = self._starts[index : index + 2]
        seal = int(_read(file, start + 1, 1).sum())  # first, as it is written last
        start += _HEADER
        if seal:
            length, expected = divmod(seal & contract.LOW_56, 2**36)
            words = _read(file, start, min(length, end - start))
            found = checksum(words, self.number << 32 | index)
            if (seal >> 56, len(words), found) != (Kind.SEAL, length, expected):
                raise DamageError
            self._sealed.add(index)
            return words
        if closed:
            raise DamageError
        words = _read(file, start, end - start)
        # A record's first word is stored last, so those before the first zero are whole.
        length = int(np.append(words == 0, True).argmax())
        if running:  # but they may have been stored during the read
            words = _read(file, start, min(length + LONGEST_RECORD, end - start))
            while length < len(words) and words[length] >> 56 in (Kind.MORE, Kind.DETAIL):
                length += 1
        elif words[length + LONGEST_RECORD :].any():
            raise DamageError
        # The Python engine appends, and may be caught before the word that names the device.
        last = kinds_of(words[1 - _LONGEST_ALLOC :]) if length == len(words) else np.zeros(0)
        if Kind.ALLOC in last:
            length -= len(last) - int((last == Kind.ALLOC).argmax())
        return words[:length]


class UncheckedVolume(Volume):
    """Format 1 has no seals. Damage shows only where the words cannot be the writer's."""

    def find_chunks(self) -> None:
        pass

    def read(self, running: bool, closed: bool, is_last: bool) -> list[Stretch]:
        if self._ended:
            return []
        self._ended = True
        words = np.fromfile(self.path, "<i8")
        kinds = kinds_of(words)
        known = [*range(Kind.TAG + 1), *(Kind.ACCESS + role for role in Role)]
        starts = np.flatnonzero((kinds != Kind.MORE) & (kinds != Kind.DETAIL))
        first = kinds[starts]
        wrong = ~np.isin(first, known)
        if not running:  # only a new chunk follows unused words
            wrong[1:] |= (first[:-1] == 0) & (first[1:] > Kind.THREAD)
        if wrong.any():
            words = words[: starts[wrong.argmax()]]
            self.damage = f"is damaged from byte {8 * len(words):,}"
        return by_thread(words, 0)


def _read(file: BinaryIO, start: int, count: int) -> Column:
    """Up to `count` words, and no more than the file has."""
    count = min(count, file.seek(0, 2) // 8 - start)
    file.seek(8 * start)
    data = file.read(8 * max(count, 0))
    return np.frombuffer(data, "<i8", len(data) // 8)
