"""The folder of one process within a recording, and the files in it that Python writes."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import itertools
import json
import os
import shutil
import socket
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from opscope.log import contract
from opscope.log.notes import Note
from opscope.log.settings import MIN_SIZE

_DEFAULT_MAX_SIZE = 2**30  # some 16 million operators, which a report reads in about 3 GB
_SHARE_OF_FREE_DISK = 0.05


def disk_budget(folder: str, max_size: int | None) -> tuple[int, int]:
    """The size limit, and the free space below which the log stops growing before that limit."""
    if max_size:
        return max_size, 0
    free = shutil.disk_usage(folder).free
    # Every process of a job takes its own share, so the shares alone could fill the disk.
    return max(min(_DEFAULT_MAX_SIZE, int(free * _SHARE_OF_FREE_DISK)), MIN_SIZE), free // 2


class Part:
    def __init__(self, recording: str, max_size: int, fail: Callable[[int], None]) -> None:
        self.volume_bytes = max_size // contract.SHARES
        self.clock_offset = time.time_ns() - time.monotonic_ns()
        self.folder = _new_folder(Path(recording))
        self._fail = fail
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._counter = itertools.count(1)
        self._state = self._open(contract.STATE, 0)
        # Held until the process ends, which is how a reader tells a running one from a dead one.
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(self._state, fcntl.LOCK_EX)
        os.write(self._state, bytes(contract.STATE_ROW.size))
        self._definitions = self._open(contract.DEFINITIONS, os.O_APPEND)
        self._steps = self._open(contract.STEPS, os.O_APPEND)
        self._step_bytes = 0

    def _open(self, name: str, flags: int) -> int:
        return os.open(self.folder / name, os.O_RDWR | os.O_CREAT | flags, 0o666)

    def now(self) -> int:
        return time.monotonic_ns() + self.clock_offset

    def write_meta(self, meta: dict[str, Any]) -> None:
        """A folder is a part once it has this file."""
        draft = self.folder / f"{contract.META}.new"
        draft.write_text(json.dumps({"version": contract.VERSION, "begin_ns": self.now(), **meta}))
        draft.replace(self.folder / contract.META)

    def define(self, *fields: Any) -> None:
        self._append(self._definitions, (json.dumps(fields, default=_plain) + "\n").encode())

    def write_note(self, note: Note, time_ns: int, site: int) -> None:
        self.define("note", note.KIND, time_ns, site, note)

    def label(self, text: str, by_user: bool = False) -> int:
        """The number of a mark's, a scope's or a category's name. It is odd for a user's label."""
        return self._number("label", text, odd=by_user)

    def module(self, root: str, path: str) -> int:
        return self._number("module", root, path)

    def _number(self, table: str, *fields: str, odd: bool = False) -> int:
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
        if self._step_bytes > self.volume_bytes:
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
        stale, self._steps = self._steps, self._open(contract.STEPS, os.O_APPEND)
        os.close(stale)

    def _append(self, file: int, data: bytes) -> None:
        if file < 0:
            return
        try:
            while data:
                data = data[os.write(file, data) :]
        except OSError as error:
            self._fail(error.errno or 0)

    def close(self) -> None:
        """Mark the log as whole, with sizes by which a reader can tell if it was cut later."""
        with contextlib.suppress(OSError, ValueError):
            volumes = self.folder.glob(f"{contract.EVENTS}.*")
            last = max(volumes, key=lambda volume: int(volume.suffix[1:]))
            sizes = last.stat().st_size, os.fstat(self._definitions).st_size
            os.pwrite(self._state, contract.STATE_ROW.pack(0, self.now(), *sizes)[8:], 8)
        self.abandon()

    def abandon(self) -> None:
        files = self._state, self._definitions, self._steps
        self._state = self._definitions = self._steps = -1
        for file in files:
            with contextlib.suppress(OSError):
                os.close(file)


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
