"""Where a rank is, and the collective that it waits in."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opscope.analysis.ranks.deaths import Death
from opscope.analysis.results import Place, place
from opscope.log.notes.collectives import Collective, Stall, WatchingCollectives
from opscope.trace.lookup import runs_backward
from opscope.trace.model import Trace
from opscope.trace.notes import notes_of
from opscope.trace.sites import Frame, user_frame

_C10D = "c10d::"


@dataclass
class Position:
    """Where a rank is, or was when it ended."""

    is_watched: bool
    is_running: bool
    trains: bool
    stall: Stall | None
    last_ns: int  # of its latest operator or allocation
    last_place: Place | None
    death: Death | None
    calls: dict[str, int] | None  # of each operator of c10d, as "broadcast"; None if not recorded


def position_of(trace: Trace, death: Death | None) -> Position:
    """Of the trace's first process."""
    stalls, ops, blocks = notes_of(trace, Stall, 0), trace.ops, trace.blocks
    latest = [(-1, 0)]
    for table, times in ((ops, ops.begin_ns), (blocks, blocks.alloc_ns)):
        if (own := table.process == 0).any():
            row = (times * own).argmax()
            latest.append((times[row], table.site[row]))
    last_ns, last_site = max(latest)
    return Position(
        is_watched=bool(notes_of(trace, WatchingCollectives, 0)),
        is_running=trace.processes[0].state == "running",
        trains=runs_backward(trace),
        stall=stalls[-1].data if stalls else None,
        last_ns=int(last_ns),
        last_place=place(trace.sites[last_site].location),
        death=death,
        calls=_c10d_calls(trace) if "operators" in trace.features else None,
    )


def _c10d_calls(trace: Trace) -> dict[str, int]:
    counts = np.bincount(trace.ops.name[trace.ops.process == 0])
    return {
        name.removeprefix(_C10D).strip("_"): int(counts[number])
        for number in np.flatnonzero(counts)
        if (name := trace.strings[number]).startswith(_C10D)
    }


def frames_of(stall: Stall) -> tuple[Frame, ...]:
    return tuple(Frame(*frame) for frame in stall.stack)


def place_of(position: Position, stall: Stall | None) -> Place | None:
    return (place(user_frame(frames_of(stall))) if stall else None) or position.last_place


def awaited_kind(stall: Stall) -> str:
    pending = pending_collective(stall)
    return pending.kind if pending else stall.call


def pending_collective(stall: Stall) -> Collective | None:
    return next((each for each in stall.collectives if not each.finished), None)
