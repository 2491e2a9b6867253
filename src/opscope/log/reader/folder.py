"""The small files of a recording: which processes it has, and how each one ended."""

from __future__ import annotations

import json
import struct
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from opscope.common.errors import OpscopeError
from opscope.log import contract
from opscope.trace.model import Process


class Meta(msgspec.Struct):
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
    dropped: int
    closed_ns: int
    last_volume_bytes: int
    definition_bytes: int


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


def part_folders(recording: Path) -> list[Path]:
    return sorted(meta.parent for meta in recording.glob(f"*/{contract.META}"))


def volumes(folder: Path) -> dict[int, Path]:
    """The event files by number, oldest first."""
    files = folder.glob(f"{contract.EVENTS}.*")
    return dict(sorted((int(f.suffix[1:]), f) for f in files if f.suffix[1:].isdecimal()))


def read_meta(folder: Path) -> Meta:
    content = read_json(folder / contract.META)
    check_version(content, folder)
    try:
        meta = msgspec.convert(content, Meta)
    except msgspec.ValidationError as error:
        raise OpscopeError(
            f"{folder / contract.META} is damaged ({error}): copy it again"
        ) from None
    if not 0 < meta.begin_ns < 2**62:
        raise OpscopeError(f"{folder / contract.META} is damaged (its start time): copy it again")
    return meta


def read_state(folder: Path) -> State:
    try:
        return State(*contract.STATE_ROW.unpack((folder / contract.STATE).read_bytes()))
    except (OSError, struct.error):
        return State(0, 0, 0, 0)


def describe_process(folder: Path, meta: Meta, state: State) -> Process:
    try:
        status = read_json(folder.parent / contract.exit_file(meta.host, meta.pid)).get("status")
    except OpscopeError:
        status = None
    status = status if isinstance(status, int) else None
    if state.closed_ns:
        condition = "finished"
    else:
        condition = "running" if status is None and _is_locked(folder / contract.STATE) else "died"
    return Process(
        pid=meta.pid,
        host=meta.host,
        parent_pid=meta.parent_pid,
        command=meta.command,
        state=condition,
        exit_status=status,
        begin_ns=meta.begin_ns,
        dropped=state.dropped,
        engine=meta.engine,
        features=meta.features,
    )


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
