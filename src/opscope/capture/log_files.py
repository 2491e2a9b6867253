"""The folder of one process within a recording, and the files in it that Python writes."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import fcntl
import itertools
import json
import mmap
import os
import shutil
import socket
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from opscope.capture.files import File, write_whole
from opscope.log import contract
from opscope.log.notes import Note
from opscope.log.settings import MIN_SIZE

_DEFAULT_MAX_SIZE = 2**30  # some 16 million operators
_SHARE_OF_FREE_DISK = 0.05


def disk_budget(folder: str, max_size: int | None) -> tuple[int, int]:
    """The size limit, and the free space below which the log stops growing before that limit."""
    if max_size:
        return max_size, 0
    free = shutil.disk_usage(folder).free
    # Every process of a job takes its own share, so the shares alone could fill the disk.
    return max(min(_DEFAULT_MAX_SIZE, int(free * _SHARE_OF_FREE_DISK)), MIN_SIZE), free // 2


class LogFiles:
    def __init__(self, recording: str, max_size: int, fail: Callable[[int], None]) -> None:
        self.quota_bytes = max_size // contract.SHARES  # for each of the files beside the events
        self.clock_offset = time.time_ns() - time.monotonic_ns()
        self.folder = _new_folder(Path(recording))
        self._fail = fail
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._counter = itertools.count(1)
        volume_bytes = min(self.quota_bytes, contract.VOLUME_BYTES)
        state = contract.STATE_ROW.pack(0, 0, volume_bytes, 1, 0, *[0] * contract.PEAK_VOLUMES)
        (self.folder / contract.STATE).write_bytes(state)
        self._unlock = _lock(self.folder / contract.STATE)
        self._state = File(self.folder / contract.STATE)
        self._definitions = File(self.folder / contract.DEFINITIONS, os.O_APPEND)
        self._steps = File(self.folder / contract.STEPS, os.O_APPEND)
        self._step_bytes = 0

    def now(self) -> int:
        return time.monotonic_ns() + self.clock_offset

    def write_meta(self, meta: dict[str, Any]) -> None:
        """Readers take a folder for a process's once it has this file."""
        content = {"version": contract.VERSION, "begin_ns": self.now(), **meta}
        write_whole(self.folder / contract.META, json.dumps(content).encode())

    def define(self, *fields: Any) -> None:
        self._append(self._definitions, (json.dumps(fields, default=_plain) + "\n").encode())

    def write_note(self, note: Note, time_ns: int, site: int) -> None:
        self.define("note", note.KIND, time_ns, site, note)

    def label(self, text: str, by_user: bool = False) -> int:
        """The number of a mark's, a scope's or a category's name. It is odd for a user's label."""
        return self._number("label", text, odd=by_user)

    def module(self, root: str, path: str) -> int:
        return self._number("module", root, path)

    def submitted(self, site: int, scope: int) -> int:
        """A number to use in place of a scope's, on a thread that works for another's site."""
        return self._number("submitted", site, scope)

    def _number(self, table: str, *fields: str | int, odd: bool = False) -> int:
        key = (table, odd, *fields)
        if key not in self._numbers:
            number = 2 * next(self._counter) + odd
            self.define(table, number, *fields)
            self._numbers[key] = number
        return self._numbers[key]

    def write_steps(self, rows: Iterable[tuple[int, ...]]) -> None:
        data = b"".join(contract.STEP_ROW.pack(*row) for row in rows)
        self._append(self._steps, data)
        self._step_bytes += len(data)
        if self._step_bytes > self.quota_bytes:
            try:
                self._fold_old_steps()
            except OSError as error:
                self._fail(error.errno or 0)

    def _fold_old_steps(self) -> None:
        """Merge the older half of the summary in pairs of steps, keeping their peaks."""
        file, draft = self.folder / contract.STEPS, self.folder / f"{contract.STEPS}.new"
        size = contract.STEP_ROW.size
        waiting: dict[tuple[int, int], tuple[int, ...]] = {}
        with open(file, "rb") as old, open(draft, "wb") as new:
            for _ in range(self._step_bytes // size // 2):
                row = contract.STEP_ROW.unpack(old.read(size))
                if earlier := waiting.pop(row[5:], None):
                    new.write(contract.STEP_ROW.pack(*row[:3], max(row[3], earlier[3]), *row[4:]))
                else:
                    waiting[row[5:]] = row
            new.writelines(contract.STEP_ROW.pack(*row) for row in waiting.values())
            shutil.copyfileobj(old, new)
            self._step_bytes = new.tell()
        draft.replace(file)
        stale, self._steps = self._steps, File(file, os.O_APPEND)
        stale.close()

    def _append(self, file: File, data: bytes) -> None:
        try:
            file.write(data)
        except OSError as error:
            self._fail(error.errno or 0)

    def close(self) -> None:
        """Mark the log as whole, with checksums by which a reader can tell if it changed later."""
        self._steps.close()
        self._definitions.close()
        closed_ns = self.now().to_bytes(8, "little")
        with contextlib.suppress(OSError):
            names = (contract.META, contract.DEFINITIONS, contract.STEPS, contract.STATE)
            files = {name: (self.folder / name).read_bytes() for name in names}
            state = files[contract.STATE]
            files[contract.STATE] = state[:8] + closed_ns + state[16:]
            checksums = {name: contract.page_checksums(data) for name, data in files.items()}
            (self.folder / contract.CHECKSUMS).write_text(json.dumps(checksums))
        with contextlib.suppress(OSError):
            self._state.write(closed_ns, 8)
        self.abandon()

    def abandon(self) -> None:
        for file in (self._state, self._definitions, self._steps):
            file.close()
        self._unlock.close()


def _lock(file: Path) -> contextlib.ExitStack:
    """Lock `file` while the process lives, which is how a reader tells that it has not died.

    A mapping holds the lock, since the program may close any descriptor. Python's own `mmap`
    would keep one, and close it later, whoever's it had become.
    """
    libc, unlock = ctypes.CDLL(None), contextlib.ExitStack()
    libc.mmap.restype = ctypes.c_void_p
    size, offset = ctypes.c_size_t(contract.STATE_ROW.size), ctypes.c_int64(0)
    with open(file, "r+b") as stream:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(stream, fcntl.LOCK_EX)
        address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, stream.fileno(), offset)
    unlock.callback(libc.munmap, ctypes.c_void_p(address), size)
    return unlock


def _plain(value: Any) -> Any:
    """What stands in JSON for a value that it has no form for."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return repr(value)


def _new_folder(recording: Path) -> Path:
    stem = f"{socket.gethostname()}-{os.getpid()}"
    for attempt in itertools.count():
        folder = recording / (f"{stem}-{attempt}" if attempt else stem)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return folder
    raise AssertionError("unreachable")
