"""The files of a recording: which processes it has, how each one ended, and what is damaged."""

from __future__ import annotations

import json
import signal
import struct
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from opscope.common.errors import OpscopeError
from opscope.common.secrets import mask_command
from opscope.log import contract
from opscope.log.notes.collectives import STALL_FILE
from opscope.trace.model import NEVER, Process

_STATE_ROW_1 = struct.Struct("<QQQQ")  # dropped, closed at; bytes of last volume, of definitions
_Checksums = dict[str, tuple[int, list[int]]]


class Meta(msgspec.Struct):
    version: int
    pid: int
    begin_ns: int
    host: str = ""
    parent_pid: int | None = None
    command: list[str] = []
    engine: str = ""
    level: str = "ops"
    steps: str | None = None
    check: list[str] = []
    max_size: int = 0
    features: list[dict[str, Any]] = []


class State(NamedTuple):
    dropped: int = 0
    closed_ns: int = 0
    volumes: range = range(0)  # those that the writer has kept, up to its latest
    peaks: tuple[int, ...] = ()  # and those that it has kept for a peak
    sizes: tuple[int, ...] = ()  # in format 1: of the last volume and the definitions, once closed


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise OpscopeError(f"{file} is damaged or unreadable: copy the recording again")
    return content


def check_version(content: dict[str, Any], path: Path) -> None:
    if not isinstance(content.get("version"), int) or content["version"] < 1:
        raise OpscopeError(f"{path} has no format version, so it is damaged: copy it again")
    if content["version"] > contract.VERSION:
        raise OpscopeError(
            f"{path} has format version {content['version']}, and this opscope reads up to"
            f" version {contract.VERSION}: upgrade opscope"
        )


def process_folders(recording: Path) -> list[Path]:
    """One that has events but has lost its `process.json` is listed too, so that it is missed."""
    files = (*recording.glob(f"*/{contract.META}"), *recording.glob(f"*/{contract.EVENTS}.*"))
    return sorted({file.parent for file in files})


def read_meta(folder: Path) -> Meta:
    content = read_json(folder / contract.META)
    check_version(content, folder)
    try:
        meta = msgspec.convert(content, Meta)
    except msgspec.ValidationError as error:
        raise OpscopeError(
            f"{folder / contract.META} is damaged ({error}): copy it again"
        ) from None
    if not 0 < meta.begin_ns < NEVER:
        raise OpscopeError(f"{folder / contract.META} is damaged (its start time): copy it again")
    return meta


def read_state(folder: Path) -> State | None:
    """None if it is missing or makes no sense."""
    data = _read(folder / contract.STATE)
    if len(data) == _STATE_ROW_1.size:
        dropped, closed_ns, *sizes = _STATE_ROW_1.unpack(data)
        return State(dropped, closed_ns, sizes=tuple(sizes))
    if len(data) != contract.STATE_ROW.size:
        return None
    dropped, closed_ns, _, first, latest, *peaks = contract.STATE_ROW.unpack(data)
    if not 0 < first <= latest + 1:
        return None
    return State(dropped, closed_ns, range(first, latest + 1), tuple(filter(None, peaks)))


class ProcessFiles:
    """One process's folder, as of the latest `refresh`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.meta = folder, read_meta(folder)
        self.damage: dict[str, str] = {}  # what is wrong, by the name of the file
        self._checksums: _Checksums = {}
        self.refresh()

    def refresh(self) -> None:
        # In this order, a process that closes its log meanwhile does not seem to have died.
        locked = _is_locked(self.folder / contract.STATE)
        self.ending = self._read_ending()
        self.stall = _read(self.folder / STALL_FILE)
        self.state, closed = self._read_state()
        status = self.ending.get("status")
        meta = self.meta
        self.process = Process(
            pid=meta.pid,
            host=meta.host,
            parent_pid=meta.parent_pid,
            command=mask_command(meta.command),  # format 1 has it as it was typed
            state="finished" if closed else "running" if locked and status is None else "died",
            exit_status=status if isinstance(status, int) else None,
            begin_ns=meta.begin_ns,
            dropped=self.state.dropped,
            engine=meta.engine,
            features=list(meta.features),
            folder=str(self.folder),
        )
        unexplained = self.process.state == "died" and self.process.exit_status is None
        if unexplained and _read(self.folder / contract.TERMINATED):
            self.process.exit_status = -signal.SIGTERM
        files = self.folder.glob(f"{contract.EVENTS}.*")
        self.volumes = sorted(int(file.suffix[1:]) for file in files if file.suffix[1:].isdecimal())

    def _read_ending(self) -> dict[str, Any]:
        """What `opscope run`, or a recorded parent, saw of the process's end."""
        try:
            return read_json(self.folder.parent / contract.exit_file(self.meta.host, self.meta.pid))
        except OpscopeError:
            return {}

    def _read_state(self) -> tuple[State, bool]:
        state = read_state(self.folder)
        has_checksums = (self.folder / contract.CHECKSUMS).exists()
        closed = bool(state.closed_ns) if state else has_checksums
        if closed and (has_checksums or self.meta.version > 1):
            try:
                data = _read(self.folder / contract.CHECKSUMS)
                self._checksums = msgspec.json.decode(data, type=_Checksums)
            except (msgspec.DecodeError, UnicodeError):
                self._checksums = {}
            if len(self._checksums) < 4 or not {contract.META, contract.STATE} < {*self._checksums}:
                self.damage[contract.CHECKSUMS] = "is missing or damaged"
            self.read(contract.META)
            self.read(contract.STATE)
        if not state or bool(state.sizes) != (self.meta.version == 1):
            self.damage[contract.STATE] = "is missing or damaged"
        return (state if state and contract.STATE not in self.damage else State()), closed

    def read(self, name: str, start: int = 0) -> bytes:
        """A small file from `start` on, as far as it is sound."""
        if name not in self._checksums:
            if not (self.folder / name).is_file():
                self.damage[name] = "is missing"
            return _read(self.folder / name, start)
        size, expected = self._checksums[name]
        data = _read(self.folder / name)
        found = contract.page_checksums(data[:size])[1]
        if len(data) >= size and found == expected:
            return data[start:]
        pages = next((n for n, crc in enumerate(expected) if found[n : n + 1] != [crc]), 0)
        self.damage[name] = f"is cut or damaged from byte {pages * contract.CHECKED_PAGE:,}"
        return data[start : pages * contract.CHECKED_PAGE]

    def size(self, name: str) -> int:
        try:
            return (self.folder / name).stat().st_size
        except OSError:  # a running program has dropped it
            return 0

    def account_for_volumes(self) -> bool:
        """Note those that are missing. Gives whether the latest is there."""
        state, present = self.state, set(self.volumes)
        if self.process.state == "running":  # it drops them as they are read
            return True
        expected = state.volumes or range(min(present, default=1), max(present, default=0) + 1)
        # A damaged range can be huge. If any volume is missing, one of the first N + 1 is.
        for number in (*state.peaks, *expected[: len(present) + 1], *expected[-1:]):
            if number not in present:
                self.damage[f"{contract.EVENTS}.{number}"] = "is missing"
        if state.closed_ns and state.sizes:
            last = f"{contract.EVENTS}.{max(present, default=1)}"
            if self.size(contract.DEFINITIONS) < state.sizes[1]:
                self.damage[contract.DEFINITIONS] = "is cut"
            if self.size(last) != state.sizes[0]:
                self.damage[last] = "is cut, or was not the last"
                return False
        return not expected or expected[-1] in present


def _read(file: Path, start: int = 0) -> bytes:
    try:
        with open(file, "rb") as stream:
            stream.seek(start)
            return stream.read()
    except (FileNotFoundError, IsADirectoryError):
        return b""


def _is_locked(file: Path) -> bool:
    """The recorder locks this file for as long as its process lives."""
    try:
        import fcntl

        with open(file, "rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (OSError, ImportError):
        pass
    return False
