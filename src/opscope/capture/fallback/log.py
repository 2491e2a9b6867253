"""Writes events and definitions. Each is one system call, so it survives the process."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import struct
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from opscope.capture.engine import Block
from opscope.capture.faults import say_once
from opscope.log import contract
from opscope.log.contract import LOW_40, LOW_56, Kind

Access = tuple[int, int, int, int]  # role, serial, layout, offset


def _word(kind: int, payload: int) -> int:
    return kind << 56 | payload & LOW_56


def _split_word(kind: int, high: int, low: int) -> int:
    return kind << 56 | (high & 0xFFFF) << 40 | low & LOW_40


class Log:
    def __init__(
        self,
        folder: Path,
        volume_bytes: int,
        spare_bytes: int,
        clock_offset: int,
        live: Callable[[], Iterable[Block]],
    ) -> None:
        self._folder, self._volume_bytes, self._spare_bytes = folder, volume_bytes, spare_bytes
        self._oldest = 1
        self._clock_offset, self._live = clock_offset, live
        self._lock = threading.RLock()  # the collector can free a tensor in the middle of an event
        self._numbers: dict[str, dict[tuple[Any, ...], int]] = {}
        self._volume, self._room, self._thread, self._last_time = 1, volume_bytes, 0, 0
        self._dropped, self._pid = 0, os.getpid()
        self._state = os.open(folder / contract.STATE, os.O_WRONLY)
        self._definitions = os.open(folder / contract.DEFINITIONS, os.O_WRONLY | os.O_APPEND)
        self._events = self._open_volume()

    def _open_volume(self) -> int:
        path = self._folder / f"{contract.EVENTS}.{self._volume}"
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)

    def is_inherited(self) -> bool:
        """True in a forked child, which frees other threads' tensors before any handler runs."""
        return os.getpid() != self._pid

    def close(self) -> None:
        # No thread may be about to write, as the program's next file gets the same descriptor. In a
        # forked child there is no other thread, but one may have held the lock.
        with contextlib.nullcontext() if self.is_inherited() else self._lock:
            files = self._state, self._definitions, self._events
            self._state = self._definitions = self._events = -1
        for file in files:
            os.close(file)

    def now(self) -> int:
        self._last_time = max(time.monotonic_ns() + self._clock_offset, self._last_time + 1)
        return self._last_time

    def fail(self, errno: int) -> None:
        if not self._dropped:
            cause = f"cannot write to {self._folder}: {os.strerror(errno)}"
            say_once(f"recording stopped, and the program goes on: {cause}")
        self._dropped += 1
        with contextlib.suppress(OSError):
            os.pwrite(self._state, struct.pack("<Q", self._dropped), 0)

    def intern(self, table: str, *fields: Any) -> int:
        numbers = self._numbers.setdefault(table, {})
        if fields not in numbers:
            with self._lock:
                self.define(table, numbers.setdefault(fields, len(numbers) + 1), *fields)
        return numbers[fields]

    def define(self, *fields: Any) -> None:
        with self._lock:
            self._write(self._definitions, (json.dumps(fields) + "\n").encode())

    def begin(self, name: int, site: int) -> None:
        self._timed(Kind.BEGIN, name << 24 | site)

    def end(self, built_graph: bool) -> None:
        self._timed(Kind.END, built_graph)

    def accesses(self, accesses: Iterable[Access]) -> None:
        words = []
        for role, serial, layout, offset in accesses:
            words.append(_split_word(Kind.ACCESS + role, layout, serial))
            if offset or layout >> 16:
                words.append(_split_word(Kind.DETAIL, layout >> 16, offset))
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
        thread = threading.get_native_id()
        with self._lock:
            if self._room <= 0 and not self._dropped and self._events >= 0:
                try:
                    self._next_volume()
                except OSError as error:
                    self.fail(error.errno or 0)
            if thread != self._thread:
                words, self._thread = [_word(Kind.THREAD, thread), *words], thread
            self._room -= 8 * len(words)
            self._write(self._events, struct.pack(f"<{len(words)}Q", *words))

    def _write(self, file: int, data: bytes) -> None:
        if self._dropped:
            return self.fail(0)
        try:
            while data and file >= 0:
                data = data[os.write(file, data) :]
        except OSError as error:
            self.fail(error.errno or 0)
        return None

    def _next_volume(self) -> None:
        self._volume += 1
        self._room, self._thread = self._volume_bytes, 0
        old, self._events = self._events, self._open_volume()
        os.close(old)
        live = b"".join(contract.LIVE_ROW.pack(*block, 0) for block in self._live())
        self._room -= min(len(live), self._volume_bytes // 2)
        draft = self._folder / f"{contract.LIVE}.new"
        draft.write_bytes(live)
        draft.replace(self._folder / f"{contract.LIVE}.{self._volume}")
        disk_is_low = shutil.disk_usage(self._folder).free < self._spare_bytes
        if self._volume - self._oldest >= (2 if disk_is_low else contract.KEPT_VOLUMES):
            for stem in (contract.EVENTS, contract.LIVE):
                (self._folder / f"{stem}.{self._oldest}").unlink(missing_ok=True)
            self._oldest += 1
