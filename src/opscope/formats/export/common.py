"""What an exporter is given. The analyses run elsewhere and hand their results in."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from opscope.trace.model import Trace
from opscope.trace.sql.database import Batches
from opscope.trace.table import Column

_CHUNK = 65536


class Curve(Protocol):
    """`levels[i]` bytes are in use from `times[i]` on."""

    times: Column
    levels: Column

    def at(self, time_ns: int | Column) -> Column: ...


class Memory(NamedTuple):
    allocated: Curve
    reserved: Curve | None = None
    driver: Curve | None = None


@dataclass
class Export:
    trace: Trace
    memory: dict[str, Memory] = field(default_factory=dict)  # by device
    findings: list[dict[str, Any]] = field(default_factory=list)  # as in `report --json`
    notes: list[str] = field(default_factory=list)
    batches: Batches | None = None  # for the tables of a folded trace


def rows(*columns: Column) -> Iterator[tuple[Any, ...]]:
    """The columns' rows as Python values, without converting all of them at once."""
    for start in range(0, len(columns[0]), _CHUNK):
        yield from zip(*(c[start : start + _CHUNK].tolist() for c in columns), strict=True)


def valid(text: str) -> str:
    """A path that is not Unicode has lone surrogates, which no consumer can decode."""
    return text.encode(errors="backslashreplace").decode()


def distinct_pids(trace: Trace) -> list[int]:
    """Each process's own, unless one is unknown or ranks on several hosts share one."""
    pids = [process.pid or 0 for process in trace.processes] or [0]
    usable = len(set(pids)) == len(pids) and all(0 < pid < 2**30 for pid in pids)
    return pids if usable else list(range(1, len(pids) + 1))


def busy_devices(export: Export) -> set[str]:
    """The devices that have memory or kernels."""
    trace = export.trace
    return {*export.memory, *(trace.strings[device] for device in np.unique(trace.kernels.device))}


def device_numbers(names: Iterable[str]) -> dict[str, int]:
    """For formats that only number their devices: `cuda:1` is 1, and `cpu` the next free one."""
    numbers: dict[str, int] = {}
    for name in sorted(names, key=lambda name: (":" not in name, name)):
        index = name.partition(":")[2]
        own = index.isdecimal() and int(index) < 4096 and int(index) not in numbers.values()
        numbers[name] = int(index) if own else max(numbers.values(), default=-1) + 1
    return numbers
