"""Notice when a rank stops communicating, and write down what it waits for and where it is.

torch's flight recorder already lists the latest collectives, those of DDP's C++ included. A thread
polls its counters, so a collective costs nothing more.
"""

from __future__ import annotations

import _thread
import contextlib
import json
import pickle
import threading
import weakref
from collections import defaultdict
from dataclasses import asdict
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from opscope.capture.collector import other_threads
from opscope.capture.faults import contained
from opscope.capture.files import write_whole
from opscope.log.codes import dtype_name
from opscope.log.notes.collectives import STALL_FILE, Collective, Stall, WatchingCollectives

if TYPE_CHECKING:
    from opscope.capture.session import Session

_POLL_SECONDS = 0.5
_STALL_NS = 10**9
_LATEST_UPDATE_NS = 30 * 10**9
_COLLECTIVES_A_GROUP = 16  # finished ones, and as many of the earliest unfinished
_MOST_INPUTS = 4
_MOST_FRAMES = 60
_DUMPS = ("_dump_fr_trace", "_dump_nccl_trace")  # gloo's recorder, and NCCL's

_watched: weakref.WeakSet[Session] = weakref.WeakSet()


def watch(session: Session) -> None:
    if session in _watched:
        return
    _watched.add(session)
    session.write_note(WatchingCollectives(), site=0)
    running = _thread.allocate_lock()
    running.acquire()
    session.cleanup.callback(running.release)

    @contained
    def poll_until_stopped() -> None:
        watcher = _Watcher(session)
        while not running.acquire(timeout=_POLL_SECONDS):
            watcher.poll()

    _thread.start_new_thread(poll_until_stopped, ())  # `threading` would show it to the program


class _Watcher:
    def __init__(self, session: Session) -> None:
        self._file, self._now = session.files.folder / STALL_FILE, session.files.now
        self._progress: object = None
        self._since_ns = self._now()
        self._stall: Stall | None = None
        self._longest_wait_ns = 0

    def poll(self) -> None:
        counters = [dump.get("pg_status") for dump in _dumps(entries=False)]
        stack, call, is_new_call = _position()
        now, stall = self._now(), self._stall
        if is_new_call or (counters, call) != self._progress:
            if stall:
                if stall.is_waiting:
                    self._longest_wait_ns = max(self._longest_wait_ns, now - stall.begin_ns)
                stall.end_ns, stall.is_over = now, True
                self._write(stall)
            self._progress, self._since_ns, self._stall = (counters, call), now, None
        elif stall:
            if now - stall.end_ns >= min((now - stall.begin_ns) // 8, _LATEST_UPDATE_NS):
                stall.end_ns, stall.stack = now, stack
                self._write(stall)
        elif now - self._since_ns >= _STALL_NS:
            collectives, group = _latest_collectives(), _given_group()
            members = _members({group, *(each.group for each in collectives)})
            self._stall = Stall(
                self._since_ns, now, stack, call, collectives, members, self._longest_wait_ns
            )
            self._stall.group, self._stall.is_listed = group, any(counters)
            self._write(self._stall)

    def _write(self, stall: Stall) -> None:
        with contextlib.suppress(OSError):  # the log says so if the disk is full
            write_whole(self._file, json.dumps(asdict(stall)).encode())


def _dumps(entries: bool, only_unfinished: bool = False) -> list[dict[str, Any]]:
    """Without their stacks, for which torch would import its compiler."""
    functions = (getattr(torch._C._distributed_c10d, name, None) for name in _DUMPS)
    return [pickle.loads(dump(entries, False, only_unfinished)) for dump in functions if dump]


def _position() -> tuple[list[tuple[str, int, str]], str, bool]:
    """The stack of a thread that is in torch.distributed, or else of the main thread.

    With the function of torch.distributed that was called, and whether that call is seen first now.
    """
    stacks = other_threads()
    inside = next((frames for frames in stacks.values() if _is_in_c10d(frames[0])), None)
    call, is_new, stack = "", False, []
    for each in inside or stacks.get(threading.main_thread().ident or 0, []):
        stack.append((each.f_code.co_filename, each.f_lineno or 0, each.f_code.co_name))
        if inside and _is_in_c10d(each):
            call = each.f_code.co_name
    if inside:
        # Sends and receives move no counter. Holding the frame would hold its tensors, so this
        # flag, which only a debugger reads, marks it as seen.
        is_new, inside[0].f_trace_lines = inside[0].f_trace_lines, False
    return stack[:_MOST_FRAMES], call, is_new


def _given_group() -> str:
    """The flight recorder may be off, and lists none of gloo's sends and receives."""
    inside = next((top for top, *_ in other_threads().values() if _is_in_c10d(top)), None)
    group = inside.f_locals.get("group") if inside else None
    world: Any = dist.distributed_c10d._world
    return world.pg_names.get(group, "") if isinstance(group, dist.ProcessGroup) else ""


def _is_in_c10d(frame: FrameType) -> bool:
    return frame.f_code.co_filename == dist.distributed_c10d.__file__


def _latest_collectives() -> list[Collective]:
    """The whole list takes some milliseconds, so it is read only if the rank is waiting anyway."""
    active = (entry for dump in _dumps(True, True) for entry in dump.get("entries", ()))
    if all(entry["retired"] for entry in active):
        return []
    groups: dict[tuple[str, bool], list[dict[str, Any]]] = defaultdict(list)
    for dump in _dumps(True):
        entries = dump.get("entries", ())
        # A group that is made anew has its old name, and counts from the start.
        current = {entry["process_group"][0]: entry["pg_id"] for entry in entries}
        for entry in entries:
            if entry["pg_id"] == current[name := entry["process_group"][0]]:
                groups[name, entry["retired"]].append(entry)
    kept = [
        entry
        for (_, finished), entries in groups.items()
        for entry in (
            entries[-_COLLECTIVES_A_GROUP:] if finished else entries[:_COLLECTIVES_A_GROUP]
        )
    ]
    if all(entry["retired"] for entry in kept):
        return []
    return [_collective(entry) for entry in sorted(kept, key=lambda e: e["time_created_ns"])]


def _collective(entry: dict[str, Any]) -> Collective:
    inputs = zip(entry["input_dtypes"], entry["input_sizes"], strict=False)
    return Collective(
        group=entry["process_group"][0],
        sequence=entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"],
        kind=entry["profiling_name"].partition(":")[2],  # after the backend's name
        inputs=[f"{dtype_name(dtype)}{list(shape)}" for dtype, shape in inputs][:_MOST_INPUTS],
        finished=entry["retired"],
        point_to_point=entry["is_p2p"],
    )


def _members(names: set[str]) -> dict[str, list[int]]:
    world: Any = dist.distributed_c10d._world
    ranks = {
        name: world.pg_group_ranks.get(group, ()) for group, name in list(world.pg_names.items())
    }
    everyone = max(map(len, ranks.values()), default=0)
    return {name: list(ranks[name]) for name in names if 0 < len(ranks.get(name, ())) < everyone}
