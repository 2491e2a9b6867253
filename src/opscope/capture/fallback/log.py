"""Writes events and definitions. Each is one system call, so it survives the process."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from opscope.capture.engine import Block
from opscope.capture.faults import say_once
from opscope.capture.files import File
from opscope.log import contract
from opscope.log.contract import LOW_40, LOW_56, Kind

Access = tuple[int, int, int, int]  # role, serial, layout, offset
_CHUNK_WORDS = 2048
_LONGEST_WRITE = 512  # words


def _word(kind: int, payload: int) -> int:
    return kind << 56 | payload & LOW_56


def _split_word(kind: int, high: int, low: int) -> int:
    return kind << 56 | (high & 0xFFFF) << 40 | low & LOW_40


def _pack(words: list[int]) -> bytes:
    return struct.pack(f"<{len(words)}Q", *words)


class Log:
    def __init__(
        self,
        folder: Path,
        quota_bytes: int,
        spare_bytes: int,
        clock_offset: int,
        live: Callable[[], Iterable[Block]],
    ) -> None:
        self._folder, self._spare_bytes = folder, spare_bytes
        self._clock_offset, self._live = clock_offset, live
        self._lock = threading.RLock()  # the collector can free a tensor in the middle of an event
        self._numbers: dict[str, dict[tuple[Any, ...], int]] = {}
        self._thread, self._last_time, self._dropped, self._pid = 0, 0, 0, os.getpid()
        self._closed = self._writing = False
        self._waiting: deque[list[int]] = deque()
        self._state = File(folder / contract.STATE)
        self._definitions = File(folder / contract.DEFINITIONS, os.O_APPEND)
        self._volume_bytes = min(quota_bytes, contract.VOLUME_BYTES)
        self._most_volumes = contract.EVENT_SHARES * quota_bytes // self._volume_bytes
        self._kept: list[int] = []
        self._first = 1
        self._peak_volumes: dict[int, tuple[int, int]] = {}  # by device: the level and the volume
        self._last_ops: dict[int, tuple[int, int, int]] = {}  # by thread: as in THREAD_ROW
        self._open_volume(1, 0)

    def is_inherited(self) -> bool:
        """True in a forked child, which frees other threads' tensors before any handler runs."""
        return os.getpid() != self._pid

    def close(self) -> None:
        if not self.is_inherited():
            with self._lock, contextlib.suppress(OSError):
                self._closed = True
                if not self._dropped:
                    self._end_volume()
        self._closed = True
        for file in (self._state, self._definitions, self._events):
            file.close()

    def now(self) -> int:
        self._last_time = max(time.monotonic_ns() + self._clock_offset, self._last_time + 1)
        return self._last_time

    def fail(self, errno: int) -> None:
        if not self._dropped:
            cause = f"cannot write to {self._folder}: {os.strerror(errno)}"
            say_once(f"recording stopped, and the program goes on: {cause}")
        self._dropped += 1
        with contextlib.suppress(OSError):
            self._state.write(_pack([self._dropped]), 0)

    def intern(self, table: str, *fields: Any) -> int:
        numbers = self._numbers.setdefault(table, {})
        if fields not in numbers:
            with self._lock:
                self.define(table, numbers.setdefault(fields, len(numbers) + 1), *fields)
        return numbers[fields]

    def define(self, *fields: Any) -> None:
        if self._dropped:
            return self.fail(0)
        try:
            return self._definitions.write((json.dumps(fields) + "\n").encode())
        except OSError as error:
            return self.fail(error.errno or 0)

    def note_level(self, device: int, level: int) -> None:
        """The volume in which a device's level was highest outlives those after it."""
        if level >= self._peak_volumes.get(device, (0, 0))[0]:
            self._peak_volumes[device] = level, self._kept[-1]

    def begin(self, name: int, site: int) -> None:
        now = self.now()
        self._timed(Kind.BEGIN, name << 24 | site, time=now)
        self._last_ops[threading.get_native_id()] = now, 0, name << 24 | site

    def end(self, built_graph: bool) -> None:
        now, thread = self.now(), threading.get_native_id()
        if last := self._last_ops.get(thread):
            self._last_ops[thread] = last[0], now, last[2]
        self._timed(Kind.END, built_graph, time=now)

    def accesses(self, accesses: Iterable[Access]) -> None:
        words = []
        for role, serial, layout, offset in accesses:
            words.append(_split_word(Kind.ACCESS + role, layout, serial))
            if offset or layout >> 16:
                words.append(_split_word(Kind.DETAIL, layout >> 16, offset))
            if len(words) >= _LONGEST_WRITE:
                self._append(words)
                words = []
        self._append(words)

    def alloc(self, block: Block, stream: int = 0) -> None:
        self._append(
            [
                _word(Kind.CLOCK, block.time >> 16),
                _word(Kind.SITE, block.site),
                _word(Kind.SERIAL, block.serial),
                _split_word(Kind.ALLOC, block.time, block.size),
                _word(Kind.MORE, block.address),
                _split_word(Kind.DETAIL, stream, block.origin << 8 | block.device),
            ]
        )

    def free(self, serial: int, site: int, time: int = 0) -> None:
        self._timed(Kind.FREE, serial, _word(Kind.SITE, site), time=time)

    def mark(self, label: int) -> None:
        self._timed(Kind.MARK, label)

    def tag(self, block: Block) -> None:
        more = _word(Kind.MORE, block.category << 28 | block.module)
        self._append([_word(Kind.TAG, block.serial), more])

    def _timed(self, kind: int, payload: int, *state: int, time: int = 0) -> None:
        now = time or self.now()
        self._append([*state, _word(Kind.CLOCK, now >> 16), _split_word(kind, now, payload)])

    def _append(self, words: list[int]) -> None:
        with self._lock:
            self._waiting.append(words)
            if self._writing:  # the collector has freed a tensor in the middle of a write
                return
            self._writing = True
            try:
                while self._waiting:
                    self._write(self._waiting.popleft())
            except OSError as error:
                self.fail(error.errno or 0)
            finally:
                self._writing = False

    def _write(self, words: list[int]) -> None:
        if self._closed or not words:
            return
        if self._dropped:
            self.fail(0)
            return
        if len(self._chunk) + len(words) + 3 > _CHUNK_WORDS:
            if 8 * _CHUNK_WORDS * (self._index + 2) > self._room:
                self._next_volume()
            else:
                self._seal(_CHUNK_WORDS)
                self._open_chunk(self._index + 1)
        if (thread := threading.get_native_id()) != self._thread:
            words, self._thread = [_word(Kind.THREAD, thread), *words], thread
        self._put(2 + len(self._chunk), words)
        self._chunk += words

    def _put(self, position: int, words: list[int]) -> None:
        self._events.write(_pack(words), 8 * (self._index * _CHUNK_WORDS + position))

    def _open_chunk(self, index: int) -> None:
        self._index, self._thread = index, 0
        self._chunk: list[int] = []
        self._put(0, [_word(Kind.CHUNK, index << 24 | _CHUNK_WORDS), 0])

    def _seal(self, size: int) -> None:
        checksum = contract.checksum(self._chunk, self._kept[-1] << 32 | self._index)
        seal = _word(Kind.SEAL, len(self._chunk) << 36 | checksum)
        self._put(0, [_word(Kind.CHUNK, self._index << 24 | size), seal])

    def _open_volume(self, number: int, list_bytes: int) -> None:
        self._events = File(self._folder / f"{contract.EVENTS}.{number}")
        self._kept.append(number)
        self._room = self._volume_bytes - min(list_bytes, self._volume_bytes // 2)
        self._open_chunk(0)
        self._write_state()

    def _end_volume(self) -> None:
        size = 2 + len(self._chunk)
        self._seal(size)
        self._put(size, [_word(Kind.CHUNK, self._index + 1 << 24)])
        self._events.close()

    def _peaks(self) -> list[int]:
        volumes = {volume for _, volume in list(self._peak_volumes.values())}
        return sorted(volumes.intersection(self._kept))[: contract.PEAK_VOLUMES]

    def _write_state(self) -> None:
        peaks = [*self._peaks(), *[0] * contract.PEAK_VOLUMES][: contract.PEAK_VOLUMES]
        row = contract.STATE_ROW.pack(0, 0, self._volume_bytes, self._first, self._kept[-1], *peaks)
        self._state.write(row[16:], 16)

    def _next_volume(self) -> None:
        self._end_volume()
        number, blocks = self._kept[-1] + 1, list(self._live())
        threads = {thread.native_id for thread in threading.enumerate()}
        self._last_ops = {t: op for t, op in list(self._last_ops.items()) if t in threads}
        rows = [_pack([len(blocks)]), *(contract.LIVE_ROW.pack(*block, 0) for block in blocks)]
        rows += [contract.THREAD_ROW.pack(t, *op) for t, op in list(self._last_ops.items())]
        live = b"".join(rows)
        draft = self._folder / f"{contract.LIVE}.new"
        draft.write_bytes(_pack([contract.checksum(memoryview(live).cast("Q"), number)]) + live)
        draft.replace(self._folder / f"{contract.LIVE}.{number}")
        self._open_volume(number, len(live))

        disk_is_low = shutil.disk_usage(self._folder).free < self._spare_bytes
        most = len(self._kept) - 1 if disk_is_low else self._most_volumes
        for old in [old for old in self._kept[:-2] if old not in self._peaks()]:
            if old >= self._first and len(self._kept) <= most:
                break
            self._kept.remove(old)
            self._first = max(self._first, old + 1)
            self._write_state()
            for stem in (contract.EVENTS, contract.LIVE):
                (self._folder / f"{stem}.{old}").unlink(missing_ok=True)
