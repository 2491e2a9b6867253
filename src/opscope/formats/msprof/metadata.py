"""The small text files of a collection: which chip wrote it, and how its counters tell the time."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opscope.common.errors import OpscopeError
from opscope.formats.msprof.slices import read_text, was_cut
from opscope.trace.model import NEVER
from opscope.trace.table import Column

_FIRST_DRIVER_WITH_FLIPS = 0x072211
_DECIMAL = re.compile(r"-?[0-9]{1,20}(\.[0-9]{0,20})?")
_SLACK_NS = 3600 * 10**9  # a record further than this from the collection is corrupt
_LONGEST_NS = 366 * 24 * _SLACK_NS
_NO_COUNTER = Fraction(1000)  # MHz: such a host stamps nanoseconds


class Chip(NamedTuple):
    log: str  # the device's task log
    flips: bool = True
    wide_ids: bool = False  # task ids have 32 bits and are unique on the device
    caveat: str = ""


_UNTRIED = "No real collection of this chip was available to check its decoding against."
_CHIPS = {
    "1": Chip("hwts", caveat=f"{_UNTRIED} Its AI CPU kernels are left out."),
    "2": Chip("hwts", flips=False, caveat=_UNTRIED),
    "3": Chip("hwts", caveat=_UNTRIED),
    "4": Chip("hwts", caveat=_UNTRIED),
    "5": Chip("stars_soc"),
    "7": Chip("stars_soc"),
    "8": Chip("stars_soc", caveat=_UNTRIED),
    "11": Chip("stars_soc", flips=False, caveat=_UNTRIED),
    "15": Chip("stars_soc", flips=False, wide_ids=True, caveat=_UNTRIED),
    "16": Chip("stars_soc", flips=False, wide_ids=True, caveat=_UNTRIED),
}


@dataclass(frozen=True)
class Clock:
    origin_ticks: int
    origin_ns: int  # Unix time
    tick_ns: Fraction
    earliest_ns: int
    latest_ns: int

    def plausible(self, ticks: Column) -> Column:
        first, last = (
            min(max(self.origin_ticks + int((ns - self.origin_ns) / self.tick_ns), 0), NEVER)
            for ns in (self.earliest_ns, self.latest_ns)
        )
        return (first <= ticks) & (ticks <= last)

    def time(self, ticks: Column) -> Column:
        return self.duration(ticks - self.origin_ticks) + self.origin_ns

    def duration(self, ticks: Column) -> Column:
        # Whole periods are exact, and what is left is small enough for a double.
        periods, rest = np.divmod(ticks, self.tick_ns.denominator)
        rounded = np.rint(rest * float(self.tick_ns)).astype(np.int64)
        return periods * self.tick_ns.numerator + rounded


class Metadata:
    """The files of `host/`, or those of `device_N/`, whose names end in `.N`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        number = folder.name.partition("_")[2]
        self._suffix = f".{number}" if number else ""
        self.info = self._read("info.json")

    @property
    def chip(self) -> Chip:
        platform = str(self.info.get("platform_version")).strip()
        if platform not in _CHIPS:
            raise OpscopeError(
                f"{self.folder.parent} is from a chip whose raw format opscope does not know"
                f" (platform_version {platform[:20]}): export it with `msprof --export=on`"
                " and open that"
            )
        chip = _CHIPS[platform]
        driver = self._number("info.json", "drvVersion", self.info.get("drvVersion") or 0)
        return chip._replace(flips=chip.flips and driver >= _FIRST_DRIVER_WITH_FLIPS)

    @property
    def level_zero(self) -> bool:
        file = self.folder / "sample.json"
        text = read_text(file) if file.is_file() else ""
        return bool(re.search(r'"prof(_l|L)evel"\s*:\s*"l(evel)?0"', text))

    @property
    def unfinished(self) -> bool:
        """The collector marked its start and never got to its end."""
        began = self.folder / f"start_info{self._suffix}.done"
        return began.exists() and not self._path("end_info").exists()

    def identity(self, key: str) -> int | None:
        text = str(self.info.get(key))
        return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else None

    def clock(self) -> Clock:
        """The clock of this folder's records."""
        begin_us, begin_raw = self._integers(
            "start_info", "collectionTimeBegin", "clockMonotonicRaw"
        )
        raw, ticks, lag = self._integers(
            "host_start.log", "clock_monotonic_raw", "cntvct", "cntvct_diff"
        )
        counter = self._rate("CPU", "Frequency")
        rate = counter or _NO_COUNTER
        begin_ns = begin_us * 1000
        origin_ns = begin_ns - begin_raw + raw + round(lag * 1000 / rate)
        if not 0 < begin_ns < NEVER // 2 or abs(origin_ns - begin_ns) > _LONGEST_NS:
            raise self._corrupt("start_info", "disagrees with host_start.log about the time")
        latest_ns = self._end_ns(begin_ns) + _SLACK_NS
        if not self._suffix:
            if not counter:
                ticks, origin_ns = begin_raw, begin_ns
            # The tasks of a static graph bear the time at which it was loaded, however long ago.
            return Clock(ticks, origin_ns, 1000 / rate, 0, latest_ns)
        device_rate = self._rate("DeviceInfo", "hwts_frequency")
        if not device_rate:
            raise self._corrupt("info.json", "has no usable hwts_frequency")
        (ticks,) = self._integers("dev_start.log", "cntvct")
        return Clock(ticks, origin_ns, 1000 / device_rate, max(begin_ns - _SLACK_NS, 0), latest_ns)

    def _end_ns(self, begin_ns: int) -> int:
        try:
            end_ns = self._integers("end_info", "collectionTimeEnd")[0] * 1000
        except OpscopeError:  # it only narrows the check for corrupt times
            end_ns = 0
        return end_ns if 0 < end_ns - begin_ns < _LONGEST_NS else begin_ns + _LONGEST_NS

    def _rate(self, group: str, key: str) -> Fraction | None:
        """A counter's rate in MHz, if there is one."""
        units = self.info.get(group)
        first = units[0] if isinstance(units, list) and units else None
        value = first.get(key) if isinstance(first, dict) else None
        rate = self._number("info.json", key, value or 0)
        if rate > 0 and not 0.001 < rate < 100_000:
            raise self._corrupt("info.json", f"has a {key} of {value} MHz")
        return rate.limit_denominator(10**9) if rate > 0 else None

    def _integers(self, name: str, *keys: str) -> list[int]:
        values = {"cntvct_diff": 0} | self._read(name)
        return [int(self._number(name, key, values.get(key))) for key in keys]

    def _number(self, name: str, key: str, value: object) -> Fraction:
        text = str(value).strip()
        if not _DECIMAL.fullmatch(text) or abs(Fraction(text)) >= NEVER:
            raise self._corrupt(name, f"has no number for {key}")
        return Fraction(text)

    def _read(self, name: str) -> dict[str, Any]:
        path = self._path(name)
        if not path.is_file():
            raise self._corrupt(name, "is missing")
        text = read_text(path)
        if name.endswith(".log"):
            if was_cut(path) and not text.endswith("\n"):
                raise self._corrupt(name, "is cut short")
            pairs = (line.partition(":") for line in text.splitlines())
            return {key.strip(): value for key, _, value in pairs}
        try:
            values = json.loads(text)
        except (ValueError, RecursionError):
            values = None
        if not isinstance(values, dict):
            raise self._corrupt(name, "is not a JSON object")
        return values

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}{self._suffix}"

    def _corrupt(self, name: str, problem: str) -> OpscopeError:
        return OpscopeError(f"{self._path(name)} {problem}: copy the whole PROF folder again")
