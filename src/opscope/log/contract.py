"""The log's layout, as docs/log-format.md gives it, for both writers and for the reader."""

from __future__ import annotations

import itertools
import struct
import zlib
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from opscope.log.codes import Origin, Role

VERSION = 2

HEADER = "recording.json"
META = "process.json"
STATE = "state"
DEFINITIONS = "definitions"
STEPS = "steps"
EVENTS = "events"
LIVE = "live"
CHECKSUMS = "checksums.json"
TERMINATED = "terminated"

# Of the size limit, the definitions and the step summary get one share each, and events the rest.
SHARES = 16
EVENT_SHARES = 14
VOLUME_BYTES = 2**23  # or one share if that is less: a reader holds a volume at a time
PEAK_VOLUMES = 8  # how many older volumes may be kept because a device peaked in them
CHECKED_PAGE = 4096  # the bytes that each checksum of a small file covers

# Dropped, closed at, the size of a volume; the first and the latest volume, and those with a peak.
STATE_ROW = struct.Struct(f"<QQQII{PEAK_VOLUMES}I")
STEP_ROW = struct.Struct("<qqqqqII")  # time, step, allocated, peak, driver, device, source
LIVE_ROW = struct.Struct("<QQQQIIIBBH")
THREAD_ROW = struct.Struct("<QQQQ")  # thread; its last operator's begin, end or 0, and op and site
STEP_SOURCES = ("explicit", "optimizer")

LOW_24 = 2**24 - 1
LOW_40 = 2**40 - 1
LOW_56 = 2**56 - 1


class Kind(IntEnum):
    """The top byte of an event word. A reader skips the kinds that it does not know."""

    THREAD = 1
    CLOCK = 2
    SITE = 3
    SERIAL = 4
    BEGIN = 5
    END = 6
    ALLOC = 7
    FREE = 8
    MARK = 9
    TAG = 10
    CHUNK = 11
    SEAL = 12
    VALUE = 13
    ARGUMENT = 14
    MORE = 16
    DETAIL = 17
    ACCESS = 32  # plus the role


class Field(NamedTuple):
    """A column of a record. Fields of one word are listed from its low end."""

    name: str
    word: int  # 0 is the record's first, which has 40 bits for fields. Each MORE word has 56.
    bits: int
    meaning: str = ""  # "float", "block", or the table of definitions that its numbers are from


class Record(NamedTuple):
    """A kind of event that is one row of a table of the Trace, and needs no code in the reader.

    The table also gets `time_ns`, `site`, `op` and `thread`, where it has such columns.
    """

    table: str
    fields: tuple[Field, ...]


RECORDS: dict[int, Record] = {
    Kind.MARK: Record("marks", (Field("name", 0, 40, "label"),)),
    Kind.VALUE: Record(
        "values",
        (
            Field("block", 0, 40, "block"),
            Field("hash", 1, 56),
            Field("norm", 2, 32, "float"),
            Field("layout", 2, 24, "layout"),
            Field("mean", 3, 32, "float"),
            Field("nonfinite", 3, 24),
            *(Field(f"projection_{k}", 4 + k, 32, "float") for k in range(4)),
            Field("role", 4, 8),
        ),
    ),
    Kind.ARGUMENT: Record(
        "arguments",
        (
            Field("name", 0, 40, "string"),
            Field("hash", 1, 56),
            Field("number", 2, 32, "float"),
            Field("text", 2, 24, "string"),
        ),
    ),
}
LONGEST_RECORD = 8  # words


def compiler_flags() -> list[str]:
    """The numbers of the kinds, roles and origins, from which the native engine's enums come."""
    return [
        f"-DOPSCOPE_{codes.__name__.upper()}S="
        + ",".join(f"k{code.name.title().replace('_', '')}={code.value}" for code in codes)
        for codes in (Kind, Role, Origin)
    ]


def checksum(words: Iterable[int], seed: int) -> int:
    """Fletcher's two sums over 64-bit words, in 36 bits. It costs the engine a cycle a word."""
    sums = list(itertools.accumulate((word ^ word >> 32 for word in words), initial=seed))
    return mix_sums(sums[-1], sum(sums))


def mix_sums(total: int, total_of_totals: int) -> int:
    odd = 0x9E3779B97F4A7C15
    return (total_of_totals * odd ^ total) * odd % 2**64 >> 28


def page_checksums(data: bytes) -> tuple[int, list[int]]:
    """A small file's entry in `CHECKSUMS`: its size, and the CRC-32 of each page."""
    starts = range(0, len(data), CHECKED_PAGE)
    return len(data), [zlib.crc32(data[start : start + CHECKED_PAGE]) for start in starts]


def exit_file(host: str, pid: int) -> str:
    """Where `opscope run` notes how the command that it started ended."""
    return f"exit.{host}.{pid}.json"
