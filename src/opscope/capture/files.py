"""Write the log's small files in a program that may be killed, or close our descriptors."""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
from pathlib import Path

_FIRST_FREE = 3  # in place of a closed stdout, a file would get what the program prints


def write_whole(path: Path, data: bytes) -> None:
    """A reader, or a kill, finds either the old content or all of the new."""
    draft = path.with_name(f"{path.name}.new")
    draft.write_bytes(data)
    draft.replace(path)


class File:
    """A daemon closes all descriptors, and then gets the same numbers for files of its own.

    So each use checks that the descriptor is still ours. native/file.h does the same.
    """

    def __init__(self, path: Path, flags: int = 0) -> None:
        self._path, self._flags = path, os.O_WRONLY | flags
        self._lock = threading.RLock()  # the collector can run a callback that writes
        self._pid = os.getpid()
        self._closed = False
        self._attach(os.O_CREAT)

    def write(self, data: bytes, offset: int | None = None) -> None:
        """Does nothing once the file is closed."""
        if self._closed:
            return
        with self._lock:
            if not self._closed and not self._is_ours():
                self._attach()
            while data and not self._closed:
                if offset is None:
                    written = os.write(self._descriptor, data)
                else:
                    written = os.pwrite(self._descriptor, data, offset)
                    offset += written
                data = data[written:]

    def close(self) -> None:
        # A forked child has no other thread, but one may have held the lock.
        with self._lock if os.getpid() == self._pid else contextlib.nullcontext():
            was_closed, self._closed = self._closed, True
            if not was_closed and self._is_ours():
                with contextlib.suppress(OSError):
                    os.close(self._descriptor)

    def _attach(self, flags: int = 0) -> None:
        descriptor = os.open(self._path, self._flags | flags, 0o666)
        if (low := descriptor) < _FIRST_FREE:
            descriptor = fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, _FIRST_FREE)
            os.close(low)
        self._descriptor, self._opened = descriptor, os.fstat(descriptor)

    def _is_ours(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), self._opened)
        except OSError:
            return False
