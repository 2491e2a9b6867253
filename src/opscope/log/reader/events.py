"""The one reader of a process's events.

It gives a span for each volume, and goes on where it stopped, so that it serves a finished log and
a growing one alike. After a volume that is missing or damaged, it resumes from the next one's list.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from opscope.log import contract
from opscope.log.contract import Kind
from opscope.log.reader import words as decoding
from opscope.log.reader.builder import SpanBuilder
from opscope.log.reader.definitions import Definitions
from opscope.log.reader.folder import ProcessFiles
from opscope.log.reader.late_values import with_late_values
from opscope.log.reader.spans import Span, as_of
from opscope.log.reader.volumes import DamageError, UncheckedVolume, Volume, read_live
from opscope.log.reader.words import Stretch
from opscope.trace.model import Trace
from opscope.trace.sites import Site
from opscope.trace.table import Column


class LogReader:
    def __init__(self, folder: Path) -> None:
        self.files = ProcessFiles(folder)
        self.definitions = Definitions(Trace("opscope", str(folder)), self.files.meta.version)
        self.reached = 0  # the number of the latest volume that was read
        self.ends_early = False  # damage hides the events after the latest span
        self._defined_bytes = 0
        self._growing: dict[int, Volume] = {}
        self._builder = SpanBuilder(self.definitions, self.files.meta.begin_ns)

    def read_definitions(self) -> bool:
        """Gives whether there were new ones."""
        text = self.files.read(contract.DEFINITIONS, self._defined_bytes)
        if whole := text.rfind(b"\n") + 1:  # the last line may be torn
            self.definitions.feed(text[:whole])
            self._defined_bytes += whole
        return bool(whole)

    def spans(self, first: int = 0) -> Iterator[Span]:
        """The events that are new as of the latest `files.refresh()`, from volume `first` on."""
        return with_late_values(self._spans(first))

    def _spans(self, first: int) -> Iterator[Span]:
        self.read_definitions()
        has_latest = self.files.account_for_volumes()
        for volume, stretches, listed in self._read_volumes(first):
            if self.files.process.state == "running":
                self.read_definitions()  # after the events, so that all of theirs are there
            if listed:
                self._builder.resume(*listed)
            span = self._builder.advance(volume.number, stretches)
            if volume.damage and self.files.meta.engine != "python":  # which writes in order
                span = as_of(span, _last_chunk_ns(stretches))
            yield span
        self.ends_early |= not has_latest

    def empty_span(self) -> Span:
        return self._builder.advance(0, [])

    def times_at(self, site: Site, op: str | None, thread: int | None) -> Column:
        """When an operator, or with None an allocation, was at a site. It is cheaper than spans."""
        self.read_definitions()
        trace, translate = self.definitions.trace, self.definitions.translate

        def is_wanted(sites: Column, payloads: Column) -> Column:
            rows = np.flatnonzero(translate("site", sites) == trace.sites.find(site))
            if op is None:
                return rows
            return rows[translate("op", payloads[rows] >> 24) == trace.strings.find(op)]

        kind, times = Kind.ALLOC if op is None else Kind.BEGIN, [np.zeros(0, np.int64)]
        for _, stretches, _ in self._read_volumes(0):
            own = (each.words for each in stretches if thread in (None, each.thread))
            times += [decoding.times_of(words, kind, is_wanted) for words in own]
        return np.sort(np.concatenate(times))

    def _read_volumes(
        self, first: int
    ) -> Iterator[tuple[Volume, list[Stretch], tuple[Column, Column] | None]]:
        """With each, the list of what was live, if it does not go on from the one before."""
        files, process = self.files, self.files.process
        running, closed = process.state == "running", process.state == "finished"
        new = [number for number in files.volumes if number > self.reached and number >= first]
        kind = UncheckedVolume if files.meta.version == 1 else Volume
        volumes = [volume for volume in self._growing.values() if volume.number >= first - 1]
        volumes += [kind(files.folder, number) for number in new]
        for volume in reversed(volumes):
            with contextlib.suppress(FileNotFoundError):
                volume.find_chunks()
        # A thread may still finish an event in the volume before the latest.
        self._growing = {volume.number: volume for volume in volumes[-2:]}
        for volume in volumes:
            number, listed = volume.number, None
            if self.ends_early and number <= self.reached:
                continue
            name = f"{contract.LIVE}.{number}"
            try:
                if self.ends_early or number > self.reached + 1:
                    listed = read_live(files.folder, number, files.meta.version)
                name = volume.path.name
                stretches = volume.read(
                    running, closed and not process.dropped, volume is volumes[-1]
                )
                volume.path.stat()  # one that was dropped meanwhile has been read as zeros
            except (FileNotFoundError, DamageError) as error:
                if not running:
                    files.damage[name] = str(error) if type(error) is DamageError else "is missing"
                self.ends_early |= number >= self.reached or not running
                continue
            if volume.damage:
                files.damage[name] = volume.damage
            is_new = number > self.reached
            self.reached, self.ends_early = max(number, self.reached), bool(volume.damage)
            if stretches or is_new:
                yield volume, stretches, listed


def _last_chunk_ns(stretches: list[Stretch]) -> int:
    """When the last sound chunk began. A later chunk, of any thread, has no earlier event."""
    for _, words in reversed(stretches):
        if len(clocks := words[decoding.kinds_of(words) == Kind.CLOCK]):
            return int(decoding.clock_time(clocks)[0])
    return 0
