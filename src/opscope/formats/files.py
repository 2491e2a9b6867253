"""Open other tools' files, plain or gzipped, within stated limits."""

from __future__ import annotations

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from opscope.common.errors import OpscopeError
from opscope.common.units import format_bytes

MAX_UNPACKED_BYTES = 64 * 2**30  # of a file that is read piece by piece
MAX_LOADED_BYTES = 8 * 2**30  # of a file that must be held whole
MAX_VALUE_BYTES = 64 * 2**20  # of one event, line or header
# Real traces pack 10 to 40 times. The ratio refuses a bomb long before the size would.
MAX_PACKING_RATIO = 500
_RATIO_APPLIES_FROM = 64 * 2**20

_GZIP_MAGIC = b"\x1f\x8b"


class Unpacked(io.BufferedIOBase):
    """A file's bytes, unpacked if it is gzipped. A cut gzip ends early and sets `truncated`."""

    def __init__(self, path: Path, limit: int = MAX_UNPACKED_BYTES) -> None:
        self.path = path
        self.truncated = False
        self._limit = limit
        self._given = 0
        self._file = open(path, "rb")  # noqa: SIM115 - closed in close()
        self._source: io.BufferedIOBase = self._file
        if self._file.peek(2).startswith(_GZIP_MAGIC):
            self._source = gzip.GzipFile(fileobj=self._file)
        elif path.stat().st_size > limit:
            self.close()
            raise self._too_large()

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()

    def read(self, size: int | None = -1) -> bytes:
        left = self._limit + 1 if size is None or size < 0 else size
        pieces = []
        while left and (piece := self.read1(min(left, 2**22))):
            pieces.append(piece)
            left -= len(piece)
        return b"".join(pieces)

    def read1(self, size: int = -1) -> bytes:
        try:
            piece = b"" if self.truncated else self._source.read1(size)
        except EOFError:
            self.truncated = True
            return b""
        except (gzip.BadGzipFile, zlib.error) as error:
            raise damaged(self.path, f"gzip: {error}") from None
        self._given += len(piece)
        if self._given > self._limit:
            raise self._too_large()
        if self._given > max(_RATIO_APPLIES_FROM, MAX_PACKING_RATIO * self._file.tell()):
            raise OpscopeError(
                f"{self.path} unpacks to over {MAX_PACKING_RATIO} times its size, which no"
                " profiler's file does: if you trust it, unpack it first"
            )
        return piece

    def _too_large(self) -> OpscopeError:
        return OpscopeError(
            f"{self.path} holds more than the limit of {format_bytes(self._limit)}:"
            " record a shorter stretch of the job"
        )


def head(path: Path, size: int = 2**16) -> bytes:
    """The first unpacked bytes, to detect a format by. A folder has none."""
    if not path.is_file():
        return b""
    with Unpacked(path) as file:
        return file.read(size)


def head_text(path: Path, size: int = 2**16) -> str:
    """The same as text. It may be any file, so nothing but its format is read from this."""
    return head(path, size).decode("utf-8-sig", "replace")


@contextlib.contextmanager
def as_text(file: Unpacked) -> Iterator[TextIO]:
    try:
        with io.TextIOWrapper(cast(BinaryIO, file), "utf-8-sig") as text:
            yield text
    except UnicodeDecodeError:
        raise not_utf8(file.path) from None


def not_utf8(path: Path) -> OpscopeError:
    return OpscopeError(f"{path} is not UTF-8 text: save it as UTF-8 (in Excel, as CSV UTF-8)")


def left_out(name: str) -> str:
    """The caveat for a file in a folder that has a known name, but not the content."""
    return f"{name} is cut short, damaged or not saved as UTF-8: left out."


def damaged(path: Path, cause: str) -> OpscopeError:
    return OpscopeError(f"{path} is damaged ({cause}): copy or export it again")
