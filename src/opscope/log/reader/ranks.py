"""Sort a recording's processes into ranks, without reading their events."""

from __future__ import annotations

import mmap
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec

from opscope.common.errors import OpscopeError
from opscope.log import contract
from opscope.log.reader.folder import read_meta

_NOTE = b'["note", "rank", '
_Number = Annotated[int, msgspec.Meta(ge=0, le=2**24)]


class _Claim(msgspec.Struct):
    """A process's latest `rank` note. capture/ranks/identity.py writes it."""

    rank: _Number | None = None
    world_size: _Number | None = None
    family: str = ""  # shared by a rank's main process and its workers
    worker: bool = False
    joined: bool = False  # torch.distributed gave the rank, and not a launcher's variables
    restarts: int = 0
    spawned: _Number | None = None  # its index under torch.multiprocessing.spawn


@dataclass(eq=False)
class _Part:
    folder: Path
    claim: _Claim
    host: str = ""
    pid: int | None = None
    begin_ns: int = 0
    parent: _Part | None = None


@dataclass
class Family:
    """One run of one rank: its main process, then its workers. Or all the processes of no rank."""

    rank: int | None
    folders: list[Path] = field(default_factory=list)
    host: str = ""
    world_size: int | None = None
    attempt: int = 0  # how often the job had been started before


def families(folders: list[Path]) -> list[Family]:
    """In order of rank and attempt, with the processes of no rank last."""
    parts = _read_parts(folders)
    _rank_by_spawn_index(parts)
    _demote_launchers(parts)
    members: dict[str | None, list[_Part]] = defaultdict(list)
    for part in parts:
        if part.claim.rank is None and part.parent and part.parent.claim.rank is not None:
            part.claim = msgspec.structs.replace(part.parent.claim, worker=True)
        members[None if part.claim.rank is None else part.claim.family].append(part)
    others = [part.folder for part in members.pop(None, [])]

    found, attempt = [], 0
    running: set[int | None] = set()
    restarts: dict[str, int] = {}
    for group in members.values():
        group.sort(key=lambda part: part.claim.worker)
        host, claim = group[0].host, group[0].claim
        # torchrun counts restarts on each host apart, and not those for a change of members.
        if claim.rank in running or restarts.get(host, claim.restarts) != claim.restarts:
            attempt, running, restarts = attempt + 1, set(), {}
        running.add(claim.rank)
        restarts[host] = claim.restarts
        found.append(Family(claim.rank, [p.folder for p in group], host, claim.world_size, attempt))
    found.sort(key=lambda family: (family.rank, family.attempt))
    return found + [Family(None, others)] * bool(others)


def _read_parts(folders: list[Path]) -> list[_Part]:
    """In the order in which they began, so each comes after its parent."""
    parts, parent_pids = [], {}
    for folder in folders:
        part = _Part(folder, _read_claim(folder))
        part.claim.family = part.claim.family or folder.name
        try:
            meta = read_meta(folder)
            part.host, part.pid, part.begin_ns = meta.host, meta.pid, meta.begin_ns
            parent_pids[part] = meta.parent_pid
        except OpscopeError:  # reading its events will say why
            pass
        parts.append(part)
    parts.sort(key=lambda part: part.begin_ns)
    latest: dict[tuple[str, int | None], _Part] = {}
    for part in parts:
        if part.pid is not None:
            part.parent = latest.get((part.host, parent_pids[part]))
            latest[part.host, part.pid] = part
    return parts


def _read_claim(folder: Path) -> _Claim:
    try:
        with (
            open(folder / contract.DEFINITIONS, "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text,
        ):
            start = text.rfind(_NOTE, 0, text.rfind(b"\n") + 1)  # the last line may be torn
            line = text[start : text.find(b"\n", start)] if start >= 0 else b""
        return msgspec.json.decode(line, type=tuple[Any, Any, Any, Any, _Claim])[-1]
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return _Claim()


def _rank_by_spawn_index(parts: list[_Part]) -> None:
    """A spawned process that died before it joined has the rank that its siblings' ranks imply."""
    siblings: dict[_Part, list[_Claim]] = defaultdict(list)
    for part in parts:
        if part.parent and part.claim.spawned is not None:
            siblings[part.parent].append(part.claim)
    for claims in siblings.values():
        joined = [c for c in claims if c.joined and c.rank is not None]
        shapes = {((c.rank or 0) - (c.spawned or 0), c.world_size) for c in joined}
        if len(shapes) != 1 or len({claim.spawned for claim in claims}) < len(claims):
            continue
        ((first, world_size),) = shapes
        for claim in claims:
            if not claim.joined and first >= 0:
                claim.rank, claim.world_size = first + (claim.spawned or 0), world_size
                claim.family, claim.worker = f"{joined[0].family}+{claim.rank}", False


def _demote_launchers(parts: list[_Part]) -> None:
    """A process that starts ranks and joins no group only inherited its variables, as from srun."""
    launchers = {
        part.parent.claim.family
        for part in parts
        if part.parent and not part.parent.claim.joined and part.claim.rank is not None
        if not part.claim.worker and part.claim.family != part.parent.claim.family
    }
    for part in parts:
        if part.claim.family in launchers:
            part.claim = _Claim()
