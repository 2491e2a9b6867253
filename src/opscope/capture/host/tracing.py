"""Once host memory has risen, find out what holds the growth and which lines add to it.

A first census notes how long every container is. Each later one, taken when the growth has doubled,
finds those that are longer. Then the user's lines are followed for a few steps.
"""

from __future__ import annotations

import time
from collections import deque
from typing import Any

from opscope.capture.host.census import Census, Growing
from opscope.capture.host.lines import Gauge, LineTracer
from opscope.capture.host.meter import Meter
from opscope.capture.host.uses import Uses
from opscope.capture.session import Session
from opscope.log.host import Sample
from opscope.log.notes import host as notes

_LEAST_GROWTH = 2 * 2**20  # before the first census, and between two
_LEAST_RISE, _FIRST_RISES = 2**15, 3
_FLOOR_CHECKS = 3  # the lowest of so many in a row leaves out a step's temporaries
_FREE_SECONDS, _CPU_SHARE = 4.0, 0.003
_MAX_CENSUSES = 64
_LARGE_ARRAYS = 64 * 2**20
_SHOWN = 8  # lines or sites in a note


class Tracing:
    def __init__(self, session: Session, meter: Meter) -> None:
        self._session, self._meter = session, meter
        self._engine: Any = session.engine
        self._census = Census(session)
        self._recent: deque[int] = deque(maxlen=_FLOOR_CHECKS)
        self._floor = self._lowest = 0  # now, and since the last census
        self._rises = 0
        self._last: Sample | None = None  # at the last census
        self._due_growth, self._censuses = _LEAST_GROWTH, 0
        self._began, self._spent = time.process_time(), 0.0
        self._tracer: LineTracer | None = None
        self._traced: set[tuple[str, str]] = set()  # the gauges that have given their lines
        self._arrays_before: dict[int, int] = {}
        self._noted_arrays = _LARGE_ARRAYS

    def on_check(self, sample: Sample, last: bool) -> None:
        if sample.numpy > self._noted_arrays:
            self._noted_arrays = sample.numpy * 5 // 4
            self._session.write_note(notes.LargestArrays(self._arrays({})), site=0)
        self._follow_floor(sample.without_warm_up)
        is_due = self._is_due(sample, last)
        if self._tracer and (last or is_due):
            self._tracer.stop()
        if is_due:
            began = time.thread_time()
            with self._session.muted():
                self._take_census(sample, last)
            self._last = self._meter.discount_own_work(sample)
            self._spent += time.thread_time() - began

    def close(self) -> None:
        if self._tracer:
            self._tracer.gauges = []
            self._tracer.stop()
        self._engine.forget_census()

    def _follow_floor(self, level: int) -> None:
        if not self._recent:
            self._floor = self._lowest = level
        self._recent.append(level)
        before, self._floor = self._floor, min(self._recent)
        self._rises += self._floor >= before + _LEAST_RISE
        self._lowest = min(self._lowest, self._floor)

    def _is_due(self, sample: Sample, last: bool) -> bool:
        grown = self._floor - self._lowest
        allowed = _FREE_SECONDS + _CPU_SHARE * (time.process_time() - self._began)
        if grown < _LEAST_GROWTH or self._spent > allowed or self._censuses >= _MAX_CENSUSES:
            return False
        if not self._last:
            return self._rises >= _FIRST_RISES and not last
        if last:  # by now the variables of the program's functions are gone
            return self._censuses == 1
        # Slow growth after a large load would take too long to double it.
        has_run_long = sample.allocations > 2 * self._last.allocations
        return has_run_long or grown >= self._due_growth

    def _take_census(self, sample: Sample, last: bool) -> None:
        before = self._last
        grown, self._lowest = self._floor - self._lowest, self._floor
        self._due_growth = min(2 * self._due_growth, 4 * grown) if before else _LEAST_GROWTH
        self._censuses += 1
        if not before:
            Uses()  # it fills a cache of ours, which must not be taken for the program's growth
            self._census.take(0)
            return
        if sample.steps > before.steps:
            grown = max(grown, sample.without_warm_up - before.without_warm_up)
        growing = self._census.take(grown)
        holders = [each.holder for each in growing]
        self._session.write_note(
            notes.Census(before.time_ns, holders, self._census.new_objects), site=0
        )
        # The checker follows lines too, and a thread has one tracer.
        if last or self._session.settings.check:
            return
        gauges = [each.gauge() for each in growing if each.can_be_watched]
        if not self._census.explains(holders, grown):
            gauges.append(self._byte_gauge(before, sample, grown, growing))
        if gauges := [gauge for gauge in gauges if (gauge.measure, gauge.path) not in self._traced]:
            self._arrays_before = {site: size for site, size, _ in self._engine.array_sites()}
            self._engine.site_every_array(True)
            self._tracer = LineTracer(self._engine, gauges, self._note_lines)

    def _byte_gauge(self, before: Sample, now: Sample, grown: int, known: list[Growing]) -> Gauge:
        """For the kind of memory that has grown most outside the holders that were found."""
        meter = self._meter
        numpy, python = now.numpy - before.numpy, now.python - before.python
        python -= now.warm_up - before.warm_up  # imports are mostly Python's objects
        unexplained = {
            "native": grown - max(numpy, 0) - max(python, 0),
            "numpy": numpy - sum(each.holder.numpy for each in known),
            "python": python - sum(each.holder.python for each in known),
        }
        kind = max(unexplained, key=unexplained.__getitem__)

        def read() -> int:
            counters = meter.counters()
            return meter.native_bytes(counters) if kind == "native" else getattr(counters, kind)

        return Gauge(kind, "", read, least=256, enough=_LEAST_GROWTH // 2)

    def _note_lines(self, tracer: LineTracer) -> None:
        self._engine.site_every_array(False)
        for gauge in tracer.gauges:
            if lines := _line_growth(tracer, gauge):
                arrays = self._arrays(self._arrays_before)
                note = notes.Lines(gauge.measure, gauge.path, lines, arrays)
                self._session.write_note(note, site=0)
                if gauge.path:  # what makes bytes grow may change, so those are traced again
                    self._traced.add((gauge.measure, gauge.path))

    def _arrays(self, before: dict[int, int]) -> list[notes.Arrays]:
        sites = self._engine.array_sites() or ()
        gained = [notes.Arrays(site, size - before.get(site, 0), n) for site, size, n in sites]
        gained.sort(key=lambda arrays: -arrays.bytes)
        return [arrays for arrays in gained[:_SHOWN] if arrays.bytes > 0]


def _line_growth(tracer: LineTracer, gauge: Gauge) -> list[notes.LineGrowth]:
    chosen = sorted(gauge.growth, key=lambda line: -abs(gauge.growth[line]))[:_SHOWN]
    uses = Uses(file for file, _ in tracer.lines)
    if gauge.measure == "numpy":
        # `a = np.append(a, make())` frees as much as it allocates, and its arrays' site shows it.
        adding = [line for line in tracer.lines if line not in chosen and uses.accumulator(*line)]
        chosen += adding[: 2 * _SHOWN]
    lines = []
    for line in chosen:
        row = notes.LineGrowth(*line, gauge.growth[line], gauge.rises[line])
        row.ran_operators = line in tracer.ran_operators
        if gauge.measure != "items":
            row.name = uses.accumulator(*line)
            row.accumulates = bool(row.name)
            row.name = row.name or (uses.receiver(*line) if row.rises > 1 else "")
            row.uses = uses.of_name(row.name) if row.name else []
        lines.append(row)
    return lines
