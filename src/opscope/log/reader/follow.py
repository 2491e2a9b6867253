"""Follows a recording while it is being written, reading only what is new."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from opscope.common.errors import OpscopeError
from opscope.log import contract, host
from opscope.log.notes.process import Rank
from opscope.log.reader.assemble import STEP_ROW, make_trace
from opscope.log.reader.events import LogReader
from opscope.log.reader.folder import process_folders
from opscope.log.reader.ranks import sort_into_ranks
from opscope.log.reader.spans import Span, join
from opscope.trace.lookup import at_rows
from opscope.trace.model import NEVER, Trace
from opscope.trace.table import Column

# How many of its latest operators and freed blocks are kept for a process, and for all of them.
_MOST_EVENTS, _FEWEST_EVENTS, _JOB_EVENTS = 2**17, 2**14, 2**20
_STEP_ROWS = 1024
# The latest volume may have only just begun, so reading starts before it where that is cheap.
_HISTORY_VOLUMES, _HISTORY_BYTES = 4, 2**24


class JobFollower:
    """`path` is a recording, or the folder of one process in it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._followers: dict[Path, Follower] = {}
        self._done: set[Path] = set()
        self._claims: dict[Path, int] = {}  # how often each process has said what its rank is
        self.ranks: dict[str, int | None] = {}  # by the path of each rank's main process
        self.problems: list[str] = []

    def folders(self) -> list[Path]:
        if (self._path / contract.META).is_file():
            return [self._path]
        return [f for f in process_folders(self._path) if (f / contract.META).is_file()]

    def has_new_process(self) -> bool:
        return bool(set(self.folders()) - self._done - set(self._followers))

    def command_ended(self) -> bool:
        """Whether `opscope run` has seen its command end, so that no process is still to come."""
        return any(self._path.glob("exit.*.json"))

    def poll(self) -> Iterator[Trace]:
        """A Trace for each process that has changed: its live blocks and its latest events."""
        folders = self.folders()
        if not folders:
            raise OpscopeError(f"{self._path} was removed while it was being read")
        claims = dict(self._claims)
        each = _JOB_EVENTS // max(len(self._followers), 1)
        for folder in (folder for folder in folders if folder not in self._done):
            try:
                follower = self._followers.pop(folder, None) or Follower(folder)
                trace = follower.poll(min(max(each, _FEWEST_EVENTS), _MOST_EVENTS))
            except (OpscopeError, OSError) as error:
                self.problems.append(str(error))
                self._done.add(folder)
                continue
            if trace and trace.processes[0].state != "running":
                self._done.add(folder)
            else:
                self._followers[folder] = follower
            if trace:
                self._claims[folder] = sum(note.kind == Rank.KIND for note in trace.notes)
                yield trace
        if claims != self._claims and any(self._claims.values()):
            self.ranks = {str(log.folders[0]): log.rank for log in sort_into_ranks(folders)}

    @property
    def running(self) -> bool:
        return bool(self._followers)


class Follower:
    """One process's live blocks, with a bounded number of its latest events."""

    def __init__(self, folder: Path) -> None:
        self._reader = LogReader(folder)
        self._held: Span | None = None
        self._detail_from_ns = 0
        self._seen: object = None

    def poll(self, limit: int = _MOST_EVENTS) -> Trace | None:
        """None if nothing has changed. At least `limit` operators and freed blocks are kept."""
        if self._reader.files.meta.version == 1:  # a volume of that format is read only once
            self._reader, self._held = LogReader(self._reader.files.folder), None
        reader, files = self._reader, self._reader.files
        # In this order, nothing that is read refers to what is not.
        files.refresh()
        rows = files.size(contract.STEPS) // STEP_ROW.itemsize
        steps = files.read(contract.STEPS, max(rows - _STEP_ROWS, 0) * STEP_ROW.itemsize)
        changed = reader.read_definitions()
        for span in reader.spans(self._first_volume()):
            self._hold(span, limit)
            changed = True
        samples = files.size(host.OWN_SAMPLES), files.size(host.TIMER_SAMPLES)
        seen = files.process.state, files.process.dropped, files.stall, steps, samples
        if not changed and seen == self._seen:
            return None
        self._seen = seen
        files.process.detail_from_ns = self._detail_from_ns
        trace = make_trace(reader, self._held or reader.empty_span(), steps)
        ops = trace.ops
        if (ops.begin_ns[1:] < ops.begin_ns[:-1]).any():  # as they are with several threads
            order = np.argsort(ops.begin_ns, kind="stable")
            made_by = at_rows(np.argsort(order), trace.blocks.op, -1)
            trace.ops, trace.blocks = ops.take(order), replace(trace.blocks, op=made_by)
        return trace

    def _hold(self, span: Span, limit: int) -> None:
        span = span.take(**dict.fromkeys(span.tables.keys() - span.ids.keys(), np.zeros(0, bool)))
        if span.after_gap:
            self._detail_from_ns = span.begin_ns
        elif self._held:
            span = join([self._held, span])
        old_ops = _older(np.where(span.ops.end_ns == NEVER, NEVER, span.ops.begin_ns), limit)
        old_blocks = _older(span.blocks.free_ns, limit)
        for times in (span.ops.begin_ns[old_ops], span.blocks.free_ns[old_blocks]):
            self._detail_from_ns = int(times.max(initial=self._detail_from_ns))
        self._held = span.take(ops=~old_ops, blocks=~old_blocks)

    def _first_volume(self) -> int:
        """Where to begin, for a reader that is new or has fallen behind."""
        files = self._reader.files
        first, total = 0, 0
        for number in files.volumes[::-1][:_HISTORY_VOLUMES]:
            total += files.size(f"{contract.EVENTS}.{number}")
            if first and (total > _HISTORY_BYTES or number != first - 1):
                break
            first = number
        return first


def _older(times: Column, limit: int) -> Column:
    """A mask of all but the latest `limit`, and those that are still to come."""
    past = times[times != NEVER]
    if len(past) <= limit:
        return np.zeros(len(times), bool)
    return times < np.partition(past, -limit)[-limit]
