"""Turn a file's bytes into text, whichever editor or spreadsheet last saved it."""

from __future__ import annotations

import codecs
import io
import re
from pathlib import Path
from typing import BinaryIO, cast

from opscope.formats.files import Unpacked, head


class TextFile(io.TextIOWrapper):
    """A file's text, whatever its encoding and line ends, and unpacked if it is gzipped."""

    def __init__(self, path: Path) -> None:
        encoding = _encoding(path)
        self.source = Unpacked(path)
        super().__init__(cast(BinaryIO, self.source), encoding, "replace")


def head_text(path: Path, size: int = 2**16) -> str:
    start = head(path, size)
    return start.decode(wide_encoding(start) or "utf-8-sig", "replace")


def wide_encoding(start: bytes) -> str:
    """The kind of UTF-16 or UTF-32 that a file begins in, or an empty string."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    zeros = [start[offset:256:2].count(0) > 32 for offset in (0, 1)]
    return {(True, False): "utf-16-be", (False, True): "utf-16-le"}.get((zeros[0], zeros[1]), "")


def _encoding(path: Path) -> str:
    """Judge by the first text that is not ASCII, which can lie anywhere in the file."""
    with Unpacked(path) as file:
        piece = file.read(2**20)
        if wide := wide_encoding(piece):
            return wide
        while piece.isascii() and piece:
            piece = file.read(2**20)
    lenient = piece.decode("utf-8", "replace")
    broken = lenient.count("\ufffd")
    if 2 * broken <= len(lenient) - len(lenient.encode("ascii", "ignore")):
        return "utf-8-sig"
    # GBK gives runs of high bytes. Western text has them one at a time.
    runs = re.findall(rb"[\x80-\xff]+", piece)
    return "gb18030" if 2 * sum(len(run) > 1 for run in runs) > len(runs) else "cp1252"
