"""Follows a recording while it is being written, reading only what is new."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from opscope.common.errors import OpscopeError
from opscope.log import contract
from opscope.log.reader import folder as files
from opscope.log.reader.blocks import read_live
from opscope.log.reader.definitions import Definitions
from opscope.log.reader.devices import apply_device_notes
from opscope.log.reader.ranks import families
from opscope.log.reader.steps import STEP_ROW, read_steps
from opscope.log.reader.tail import Tail
from opscope.log.reader.window import Window
from opscope.trace.model import NEVER, Process, Trace, is_time

# How many of its latest operators and freed blocks are kept for a process, and for all of them.
_MOST_EVENTS, _FEWEST_EVENTS, _JOB_EVENTS = 2**17, 2**14, 2**20
_STEP_ROWS = 1024
# The latest volume may have only just begun, so reading starts before it where that is cheap.
_HISTORY_VOLUMES, _HISTORY_BYTES = 4, 2**24
_ATTEMPTS = 3


class Job:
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
        return files.part_folders(self._path)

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
        share = _JOB_EVENTS // max(len(self._followers), 1)
        for folder in (folder for folder in folders if folder not in self._done):
            try:
                follower = self._followers.pop(folder, None) or Follower(folder)
                trace = follower.poll(min(max(share, _FEWEST_EVENTS), _MOST_EVENTS))
            except (OpscopeError, OSError) as error:
                self.problems.append(str(error))
                self._done.add(folder)
                continue
            if trace and trace.processes[0].state != "running":
                self._done.add(folder)
            else:
                self._followers[folder] = follower
            if trace:
                self._claims[folder] = sum(note.kind == "rank" for note in trace.notes)
                yield trace
        if claims != self._claims and any(self._claims.values()):
            self.ranks = {str(family.folders[0]): family.rank for family in families(folders)}

    @property
    def running(self) -> bool:
        return bool(self._followers)


class Follower:
    """One process."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._meta = files.read_meta(folder)
        self._definitions = Definitions(Trace("opscope", str(folder)))
        self._defined_bytes = 0
        self._tails: dict[int, Tail] = {}
        self._window = Window()
        self._damaged = False
        self._seen: object = None

    def poll(self, limit: int = _MOST_EVENTS) -> Trace | None:
        """None if nothing has changed. At least `limit` operators and freed blocks are kept."""
        # In this order, nothing that is read refers to what is not.
        process, closed_ns = self._process()
        steps = self._latest_steps()
        grown = self._read_events(limit, process.state != "running")
        self._read_definitions()
        seen = process.state, process.dropped, steps, self._defined_bytes
        if not grown and seen == self._seen:
            return None
        self._seen = seen

        trace = replace(self._definitions.trace, processes=[process], caveats=[])
        self._definitions.damaged = False  # what an earlier look missed may be defined by now
        self._window.fill(trace, self._definitions)
        read_steps(trace, steps, self._definitions)
        apply_device_notes(trace)
        times = (trace.ops.begin_ns, trace.blocks.alloc_ns, trace.blocks.free_ns)
        begin = max(process.begin_ns, closed_ns)
        process.end_ns = max(int(t.max(initial=begin, where=is_time(t))) for t in times)
        if process.dropped:
            trace.caveats.append("The log could not be written to its end: figures are stale.")
        elif self._damaged or (self._definitions.damaged and process.state != "running"):
            trace.caveats.append("The log is cut or damaged: figures cover what could be read.")
        return trace

    def _process(self) -> tuple[Process, int]:
        for _ in range(2):  # one that closes its log between two reads seems to have died
            state = files.read_state(self._folder)
            process = files.describe_process(self._folder, self._meta, state)
            if process.state != "died":
                break
        if state.closed_ns:
            sizes = [volume.stat().st_size for volume in files.volumes(self._folder).values()]
            self._damaged |= not sizes or sizes[-1] < state.last_volume_bytes
        return process, state.closed_ns if state.closed_ns < NEVER else 0

    def _latest_steps(self) -> bytes:
        with open(self._folder / contract.STEPS, "rb") as file:
            rows = file.seek(0, 2) // STEP_ROW.itemsize
            file.seek(max(rows - _STEP_ROWS, 0) * STEP_ROW.itemsize)
            return file.read()

    def _read_definitions(self) -> None:
        with open(self._folder / contract.DEFINITIONS, "rb") as file:
            file.seek(self._defined_bytes)
            text = file.read()
        if whole := text.rfind(b"\n") + 1:  # the last line may be unfinished
            self._definitions.feed(text[:whole])
            self._defined_bytes += whole

    def _read_events(self, limit: int, ended: bool) -> bool:
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(FileNotFoundError):
                return self._read_volumes(limit, ended)
            self._tails = {}  # the program dropped a volume before it was read
        self._damaged |= ended
        return ended

    def _read_volumes(self, limit: int, ended: bool) -> bool:
        volumes = files.volumes(self._folder)
        if not volumes:
            return False
        first, reached = self._first_volume(volumes), max(self._tails, default=0)
        grown = reached not in volumes or reached < first - 1
        if grown:
            carried = read_live(self._folder / f"{contract.LIVE}.{first}")[0] if first > 1 else None
            self._window, self._tails, reached = Window(carried), {}, first - 1
        latest = max(volumes)
        for number in range(reached + 1, latest + 1):
            self._tails[number] = Tail(self._folder / f"{contract.EVENTS}.{number}")
        for number in sorted(self._tails):
            for thread, events in self._tails[number].read(ended):
                self._window.add(thread, events, limit)
                self._damaged |= events.damaged
                grown = True
            (self._folder / f"{contract.EVENTS}.{number}").stat()  # a dropped one reads as zeros
            if number < latest - 1:  # a thread may still finish an event in the one before
                del self._tails[number]
        return grown

    def _first_volume(self, volumes: dict[int, Path]) -> int:
        """Where to begin, for a reader that is new or has fallen behind."""
        first, total = 0, 0
        for number in sorted(volumes, reverse=True)[:_HISTORY_VOLUMES]:
            total += volumes[number].stat().st_size
            if first and total > _HISTORY_BYTES:
                break
            if number == 1 or (self._folder / f"{contract.LIVE}.{number}").is_file():
                first = number
        return first or max(volumes)
