"""Log this process's rank as soon as anything tells it, so that it is known after an early kill."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from opscope.capture import patches
from opscope.capture.faults import contained
from opscope.capture.ranks import stalls
from opscope.log.notes.process import Rank

if TYPE_CHECKING:
    from opscope.capture.session import Session

# Workers inherit it, however they are started, and so learn whose they are.
_PARENT_VARIABLE = "OPSCOPE_RANK"
# The innermost launcher comes first: srun may start torchrun.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_RESTARTS = "TORCHELASTIC_RESTART_COUNT"
_SET_BY_LAUNCHERS = ("LOCAL_RANK", _RESTARTS, *(name for pair in _LAUNCHERS for name in pair))


# Not in closures: a forked child goes on in its parent's wrappers, with a session of its own.
_session: Session | None = None
_claim = Rank()
_claimed_by = 0


def attach(session: Session) -> Rank:
    global _session
    _session = session
    session.cleanup.callback(_detach)
    _log(_claim if _claimed_by == os.getpid() else _first_claim())
    if dist.is_available():
        c10d = dist.distributed_c10d
        # The rendezvous is made before it blocks, which it does for good if a peer has died.
        patches.after(session, c10d, "rendezvous", _on_rendezvous)
        patches.after(session, c10d, "_update_default_pg", _on_default_group)
        if not session.forked:
            _on_default_group()
    patches.replace(session, sys.modules["torch.multiprocessing.spawn"], "_wrap", _watch_spawned)
    return _claim


def _detach() -> None:
    global _session
    _session = None


def _first_claim() -> Rank:
    launched = _from_launcher()
    try:
        fields, variables, pid = json.loads(os.environ[_PARENT_VARIABLE])
        parent = Rank(**fields)
    except (KeyError, ValueError, TypeError):
        parent, variables, pid = None, None, None
    if parent and pid == os.getpid() and variables == _launcher_variables():
        return parent  # the same process, after an exec
    if parent and (
        not launched
        or variables == _launcher_variables()
        or (parent.joined and launched == (parent.rank, parent.world_size))
    ):
        return replace(parent, worker=True, spawned=None)
    if not launched:
        return Rank()
    return Rank(*launched, _new_id(), restarts=_number(_RESTARTS) or 0)


def _from_launcher() -> tuple[int, int] | None:
    # sbatch sets the tasks' variables for the batch script too, which is none of them.
    in_batch_script = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ
    # Lightning gives its ranks no RANK. On the first host, the local one is the same.
    lightning = [("LOCAL_RANK", "WORLD_SIZE")] * (_number("NODE_RANK") == 0)
    for rank_name, size_name in (_LAUNCHERS[0], *lightning, *_LAUNCHERS[1:]):
        rank, size = _number(rank_name), _number(size_name)
        if rank is None or size is None or rank >= size:
            continue
        alone = size == 1 or (rank_name == "SLURM_PROCID" and in_batch_script)
        return None if alone and rank_name != "RANK" else (rank, size)
    return None


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() and len(text) < 8 else None


def _launcher_variables() -> list[str | None]:
    return [os.environ.get(name) for name in _SET_BY_LAUNCHERS]


def _new_id() -> str:
    return os.urandom(8).hex()


def _log(claim: Rank) -> None:
    global _claim, _claimed_by
    _claim, _claimed_by = claim, os.getpid()
    if _session and claim != Rank():
        _session.write_note(claim, site=0)
    if claim.rank is not None and not claim.worker:
        os.environ[_PARENT_VARIABLE] = json.dumps(
            [asdict(claim), _launcher_variables(), os.getpid()]
        )


def _join(rank: int | None, world_size: int | None) -> None:
    if not _session or rank is None or world_size is None or not 0 <= rank < world_size:
        return
    if _claim.joined and (rank, world_size) == (_claim.rank, _claim.world_size):
        return  # nothing new; or a rank's helper with a group of its own, as for checkpoints
    if world_size == 1 and (_claim.world_size or 1) > 1:
        return  # one task of several, each working alone
    shared_id = _new_id() if _claim.worker or not _claim.family else _claim.family
    _log(Rank(rank, world_size, shared_id, False, True, _claim.restarts, _claim.spawned))


def _on_rendezvous(url: str, rank: int = -1, world_size: int = -1, **_: Any) -> None:
    if url.startswith("env://"):
        _join(
            rank if rank >= 0 else _number("RANK"),
            world_size if world_size > 0 else _number("WORLD_SIZE"),
        )
    else:
        _join(rank, world_size)


def _on_default_group(*_: Any) -> None:
    group = dist.group.WORLD
    # A fake group lets one process act as a rank of many.
    if isinstance(group, dist.ProcessGroup) and dist.get_backend() != "fake":
        _join(group.rank(), group.size())
        if _session and group.size() > 1:
            stalls.watch(_session)


def _watch_spawned(run: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.multiprocessing.spawn` numbers its children, and catches their exceptions."""

    def spawned(function: Callable[..., Any], index: int, *rest: Any, **options: Any) -> Any:
        def watched(*args: Any) -> Any:
            try:
                return function(*args)
            except Exception as error:
                if _session:
                    _session.note_exception(error)
                raise

        contained(_log)(replace(_claim, spawned=index))
        return run(watched, index, *rest, **options)

    return spawned
