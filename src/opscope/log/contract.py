"""The log's layout, as docs/log-format.md gives it. capture/native/format.h is its twin in C++."""

from __future__ import annotations

import struct
from enum import IntEnum

from opscope.log.codes import Origin, Role

VERSION = 1

HEADER = "recording.json"
META = "process.json"
STATE = "state"
DEFINITIONS = "definitions"
STEPS = "steps"
EVENTS = "events"
LIVE = "live"

# Of the size limit, each volume of events, the step summary and the definitions get one share.
SHARES = 16
KEPT_VOLUMES = 14

STATE_ROW = struct.Struct("<QQQQ")  # dropped, closed at, bytes of the last volume, of definitions
STEP_ROW = struct.Struct("<qqqqqII")  # time, step, allocated, peak, driver, device, source
LIVE_ROW = struct.Struct("<QQQQIIIBBH")
STEP_SOURCES = ("explicit", "optimizer")

LOW_40 = 2**40 - 1
LOW_56 = 2**56 - 1


class Kind(IntEnum):
    """The top byte of an event word."""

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
    MORE = 16
    DETAIL = 17
    ACCESS = 32  # plus the role


def compiler_flags() -> list[str]:
    """The numbers of the kinds, roles and origins, from which the native engine's enums come."""
    return [
        f"-DOPSCOPE_{codes.__name__.upper()}S="
        + ",".join(f"k{code.name.title().replace('_', '')}={code.value}" for code in codes)
        for codes in (Kind, Role, Origin)
    ]


def exit_file(host: str, pid: int) -> str:
    """Where `opscope run` notes how the command that it started ended."""
    return f"exit.{host}.{pid}.json"
