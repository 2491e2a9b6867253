"""Turn the numbered slices of a `data` folder into records, and keep count of what is lost."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from opscope.common.errors import OpscopeError
from opscope.formats.files import Unpacked, as_text
from opscope.trace.table import Column

SLICE = re.compile(r"(.+)\.slice_([0-9]{1,9})")
_FILE_SIZE = re.compile(rb"filesize:\s*([0-9]{1,18})")
_PROBED_RECORDS = 64


@dataclass
class Losses:
    """The stems of the files that are not whole."""

    aged: set[str] = field(default_factory=set)  # the collector deleted their oldest slices
    damaged: set[str] = field(default_factory=set)

    def __bool__(self) -> bool:
        return bool(self.aged or self.damaged)


def layout(size: int, **fields: tuple[int, Any]) -> np.dtype[Any]:
    """A record of `size` bytes, from the offset and the type of each field that is used."""
    offsets, formats = zip(*fields.values(), strict=True)
    return np.dtype(
        {"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": size}
    )


def read_text(path: Path) -> str:
    with as_text(Unpacked(path)) as file:
        return file.read()


def was_cut(path: Path) -> bool:
    """Whether the file is shorter than the collector's marker beside it says."""
    marker = path.with_name(path.name + ".done")
    written = marker.is_file() and _FILE_SIZE.search(marker.read_bytes())
    return bool(written and path.stat().st_size < int(written[1]))


class DataFolder:
    def __init__(self, path: Path, losses: Losses) -> None:
        self.path, self.losses = path, losses
        self._slices: dict[str, dict[int, Path]] = {}
        for file in sorted(path.glob("*.slice_*")):
            if (match := SLICE.fullmatch(file.name)) and file.is_file():
                self._slices.setdefault(match[1], {})[int(match[2])] = file

    def stems(self, name: str) -> list[str]:
        """The byte streams that hold `name`: the host keeps an aging and an unaging one."""
        return [s for s in (name, f"aging.{name}", f"unaging.{name}") if s in self._slices]

    def records(self, name: str, record: np.dtype[Any], magic: int) -> Column:
        """The whole records of `name` whose `magic` field is right, in file order."""
        parts = [part for stem in self.stems(name) for part in self._read(stem, record, magic)]
        return np.concatenate(parts) if parts else np.empty(0, record)

    def dictionary(self, name: str) -> dict[str, str]:
        """The `key:text` lines of `name`. Like a record, a line can straddle two slices."""
        lines: list[str] = []
        for stem in self.stems(name):
            slices, carried = self._slices[stem], ""
            if min(slices):
                self.losses.aged.add(stem)
            for number, file in sorted(slices.items()):
                *whole, carried = (carried + read_text(file)).split("\n")
                lines += whole
                if was_cut(file) or (number + 1 not in slices and number < max(slices)):
                    self.losses.damaged.add(stem)
                    carried = ""
            lines.append(carried)
        pairs = (line.partition(":") for line in lines)
        return {key.strip(): text.strip() for key, colon, text in pairs if colon}

    def _read(self, stem: str, record: np.dtype[Any], magic: int) -> list[Column]:
        slices, size = sorted(self._slices[stem].items()), record.itemsize
        total = sum(file.stat().st_size for _, file in slices)
        following, skip = slices[0][0], 0
        if following:
            self.losses.aged.add(stem)
            skip = total % size
        parts, carried, whole = [], b"", True
        for number, file in slices:
            if number != following:
                carried, whole = b"", False
            data = carried + file.read_bytes()
            start = _alignment(data, record, magic, skip)
            # At the front of aged data, a cut record is expected wherever it ends.
            whole &= start == 0 or (number == slices[0][0] and number > 0)
            count, rest = divmod(max(len(data) - start, 0), size)
            found = np.frombuffer(memoryview(data)[start:], record, count)
            parts.append(found[found["magic"] == magic])
            cut = was_cut(file)
            whole &= len(parts[-1]) == count and not cut
            carried = b"" if cut else data[len(data) - rest :]
            following, skip = number + 1, max(start - len(data), 0)
        if not whole or carried:
            self.losses.damaged.add(stem)
        if total >= 2 * size and not any(map(len, parts)):
            raise OpscopeError(
                f"{slices[0][1]} holds no msprof records of {size} bytes: it is corrupt or from an"
                " unknown CANN release, so export it with `msprof --export=on` and open that"
            )
        return parts


def _alignment(data: bytes, record: np.dtype[Any], magic: int, expected: int) -> int:
    """Where records begin in `data`: as expected, unless the magic is clearly somewhere else."""
    size, place = record.itemsize, record.fields["magic"][1]  # type: ignore[index]
    head = np.frombuffer(data, np.uint8)[place : size * _PROBED_RECORDS]
    hits = np.flatnonzero((head[:-1] == magic & 0xFF) & (head[1:] == magic >> 8))
    votes = np.bincount(hits % size, minlength=size)
    if len(data) < 2 * size or 2 * votes[expected] >= votes.max():
        return expected
    return int(votes.argmax())
