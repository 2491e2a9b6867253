"""Sort a recording's processes into ranks, without reading their events."""

from __future__ import annotations

import mmap
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from opscope.common.errors import OpscopeError
from opscope.log import contract
from opscope.log.notes.process import Rank
from opscope.log.reader.folder import read_meta

_NOTE = b'["note", "rank", '


@dataclass(eq=False)
class _Process:
    folder: Path
    claim: Rank
    host: str = ""
    pid: int | None = None
    begin_ns: int = 0
    parent: _Process | None = None


@dataclass
class RankLog:
    """One run of one rank: its main process, then its workers. Or all the processes of no rank."""

    rank: int | None
    folders: list[Path] = field(default_factory=list)
    host: str = ""
    world_size: int | None = None
    attempt: int = 0  # how often the job had been started before


def sort_into_ranks(folders: list[Path]) -> list[RankLog]:
    """In order of rank and attempt, with the processes of no rank last."""
    processes = _read_processes(folders)
    _rank_by_spawn_index(processes)
    _demote_launchers(processes)
    members: dict[str | None, list[_Process]] = defaultdict(list)
    for process in processes:
        if process.claim.rank is None and process.parent and process.parent.claim.rank is not None:
            process.claim = replace(process.parent.claim, worker=True)
        members[None if process.claim.rank is None else process.claim.family].append(process)
    others = [process.folder for process in members.pop(None, [])]

    found, attempt = [], 0
    running: set[int | None] = set()
    restarts: dict[str, int] = {}
    for group in members.values():
        group.sort(key=lambda process: process.claim.worker)
        host, claim = group[0].host, group[0].claim
        # torchrun counts restarts on each host apart, and not those for a change of members.
        if claim.rank in running or restarts.get(host, claim.restarts) != claim.restarts:
            attempt, running, restarts = attempt + 1, set(), {}
        running.add(claim.rank)
        restarts[host] = claim.restarts
        found.append(
            RankLog(claim.rank, [p.folder for p in group], host, claim.world_size, attempt)
        )
    found.sort(key=lambda log: (log.rank, log.attempt))
    return found + [RankLog(None, others)] * bool(others)


def _read_processes(folders: list[Path]) -> list[_Process]:
    """In the order in which they began, so each comes after its parent."""
    processes, parent_pids = [], {}
    for folder in folders:
        claim = _read_claim(folder)
        process = _Process(folder, replace(claim, family=claim.family or folder.name))
        try:
            meta = read_meta(folder)
            process.host, process.pid, process.begin_ns = meta.host, meta.pid, meta.begin_ns
            parent_pids[process] = meta.parent_pid
        except OpscopeError:  # reading its events will say why
            pass
        processes.append(process)
    processes.sort(key=lambda process: process.begin_ns)
    latest: dict[tuple[str, int | None], _Process] = {}
    for process in processes:
        if process.pid is not None:
            process.parent = latest.get((process.host, parent_pids[process]))
            latest[process.host, process.pid] = process
    return processes


def _read_claim(folder: Path) -> Rank:
    try:
        with (
            open(folder / contract.DEFINITIONS, "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text,
        ):
            start = text.rfind(_NOTE, 0, text.rfind(b"\n") + 1)  # the last line may be torn
            line = text[start : text.find(b"\n", start)] if start >= 0 else b""
        return msgspec.json.decode(line, type=tuple[Any, Any, Any, Any, Rank])[-1]
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return Rank()


def _rank_by_spawn_index(processes: list[_Process]) -> None:
    """A spawned process that died before it joined has the rank that its siblings' ranks imply."""
    siblings: dict[_Process, list[_Process]] = defaultdict(list)
    for process in processes:
        if process.parent and process.claim.spawned is not None:
            siblings[process.parent].append(process)
    for spawned in siblings.values():
        joined = [p.claim for p in spawned if p.claim.joined and p.claim.rank is not None]
        shapes = {((c.rank or 0) - (c.spawned or 0), c.world_size) for c in joined}
        if len(shapes) != 1 or len({p.claim.spawned for p in spawned}) < len(spawned):
            continue
        ((first, world_size),) = shapes
        for process in spawned:
            if not process.claim.joined and first >= 0:
                rank = first + (process.claim.spawned or 0)
                family = f"{joined[0].family}+{rank}"
                process.claim = replace(
                    process.claim, rank=rank, world_size=world_size, family=family, worker=False
                )


def _demote_launchers(processes: list[_Process]) -> None:
    """A process that starts ranks and joins no group only inherited its variables, as from srun."""
    launchers = {
        process.parent.claim.family
        for process in processes
        if process.parent and not process.parent.claim.joined and process.claim.rank is not None
        if not process.claim.worker and process.claim.family != process.parent.claim.family
    }
    for process in processes:
        if process.claim.family in launchers:
            process.claim = Rank()
