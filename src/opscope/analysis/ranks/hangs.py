"""A job whose ranks wait for each other, or for one that never arrives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from opscope.analysis.ranks import describe_ranks
from opscope.analysis.ranks.deaths import Blame
from opscope.analysis.ranks.positions import (
    Position,
    awaited_kind,
    pending_collective,
    place_of,
)
from opscope.analysis.ranks.waits import LEAST_WAIT_NS, SURE_WAIT_NS, why_intended
from opscope.analysis.results import Finding, Place, Related
from opscope.common.units import format_duration
from opscope.log.notes.collectives import Stall

KINDS = ("hang",)

_CLEAN_UP_NS = 30 * 10**9  # from a timeout to the error that ends the rank
_MOST_POSITIONS = 8
# In these every rank gives the same tensors. In others, such as all_to_all, they may differ.
_SAME_INPUTS = ("all_reduce", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base")


def blind_spots(positions: Mapping[int, Position]) -> dict[str, str]:
    ranks = positions.values()
    in_doubt = any(
        each.is_running or (each.death and each.death.blame == Blame.PEER) for each in ranks
    )
    if in_doubt and not any(each.is_watched for each in ranks):
        return {"hang": "the ranks' collectives were not followed"}
    stalls = [stall for each in ranks if (stall := _last_stall(each, timed_out=True))]
    if in_doubt and stalls and not any(stall.is_listed or stall.is_waiting for stall in stalls):
        return {
            "hang": "torch's flight recorder lists no collective, so a wait such as DDP's in"
            " backward cannot be seen: set TORCH_FR_BUFFER_SIZE=2000"
        }
    return {}


def find_hang(positions: Mapping[int, Position]) -> tuple[Finding | None, list[str]]:
    """The hang, or else a caveat for a long wait that the program seems to intend.

    `positions` are those of one attempt, by rank.
    """
    deaths = [each.death for each in positions.values() if each.death]
    first = next((death for death in deaths if death.was_first), None)
    timed_out = first is not None and first.blame == Blame.PEER
    stalls = {
        rank: stall for rank, each in positions.items() if (stall := _last_stall(each, timed_out))
    }
    waiting = {rank: stall for rank, stall in stalls.items() if stall.is_waiting}
    if not waiting or _died_first_of_itself(positions, waiting):
        return None, []
    waited = max(stall.end_ns - stall.begin_ns for stall in waiting.values())
    usual = max(stall.longest_wait_ns for stall in waiting.values())
    mismatch = _first_mismatch(waiting)
    if not (mismatch or timed_out or waited >= max(LEAST_WAIT_NS, 2 * usual)):
        return None, []

    absent = _awaited(positions, waiting) - waiting.keys()
    if not (mismatch or timed_out) and (why := why_intended(positions, stalls, absent, waited)):
        return None, [f"{_who_waited(waiting, waited)}. That is not taken for a hang: {why}."]

    places: dict[tuple[str, Place | None], list[int]] = defaultdict(list)
    for rank in [*sorted(absent), *sorted(waiting)]:
        stall = stalls.get(rank)
        places[_doing(positions[rank], stall), place_of(positions[rank], stall)].append(rank)
    # The odd one out is the one to look at: a rank that never came, or else the fewest alike.
    rows = sorted(places.items(), key=lambda row: (row[1][0] not in absent, len(row[1])))
    is_running = any(positions[rank].is_running for rank in waiting)
    is_sure = mismatch or deaths or not is_running or waited >= SURE_WAIT_NS
    message, remedy = _wording(waiting, absent, mismatch, waited)
    hang = Finding(
        kind="hang",
        severity="error" if is_sure else "warning",
        message=message,
        remedy=remedy,
        location=next((at for (_, at), _ in rows if at), None),
        related=[
            Related(
                f"{describe_ranks(ranks)}: {doing}", at.file if at else "", at.line if at else 0
            )
            for (doing, at), ranks in rows[:_MOST_POSITIONS]
        ],
        ranks=sorted({*waiting, *absent}),
        time_ns=max(stall.end_ns for stall in waiting.values()),
    )
    return hang, []


def _last_stall(position: Position, timed_out: bool) -> Stall | None:
    """The stall that the rank is in, or that it ended in. A timeout ends one just before that."""
    stall, death = position.stall, position.death
    if not stall or not (position.is_running or death):
        return None
    if not stall.is_over:
        return stall
    soon_after = death and (death.time_ns or 0) - stall.end_ns < _CLEAN_UP_NS
    return stall if timed_out and soon_after else None


def _died_first_of_itself(positions: Mapping[int, Position], waiting: Mapping[int, Stall]) -> bool:
    """Then the others waited only because it had died, and its death is the finding."""
    for rank, position in positions.items():
        if (death := position.death) and death.was_first and rank not in waiting:
            others = (positions[other] for other in waiting)
            outlived = any(o.is_running or (o.death and o.death.followed) for o in others)
            return death.blame == Blame.OWN or (death.blame == Blame.UNCLEAR and outlived)
    return False


def _awaited(positions: Mapping[int, Position], waiting: Mapping[int, Stall]) -> set[int]:
    awaited: set[int] = set()
    for stall in waiting.values():
        pending = pending_collective(stall)
        group = pending.group if pending else stall.group
        if group not in stall.members:
            return set(positions)
        awaited.update(stall.members[group])
    return awaited & positions.keys()


def _first_mismatch(waiting: Mapping[int, Stall]) -> str | None:
    """Describes the first collective that ranks made differently, in a group that one waits in."""
    stuck = {pending.group for stall in waiting.values() if (pending := pending_collective(stall))}
    made: dict[tuple[int, str], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, stall in waiting.items():
        # Coalesced collectives share a number, and the first stands for them.
        firsts = {
            (each.sequence, each.group): each
            for each in reversed(stall.collectives)
            if each.group in stuck and not each.point_to_point
        }
        for key, each in firsts.items():
            inputs = f" of {', '.join(each.inputs)}" if each.kind in _SAME_INPUTS else ""
            made[key][each.kind + inputs].append(rank)
    for (sequence, group), versions in sorted(made.items()):
        if len(versions) > 1:
            listed = [f"{what} on {describe_ranks(ranks)}" for what, ranks in versions.items()]
            return f"collective {sequence} of group {group} is {', but '.join(listed[:3])}"
    return None


def _doing(position: Position, stall: Stall | None) -> str:
    if stall and stall.is_waiting:
        return f"in {awaited_kind(stall)}"
    if stall:
        return "elsewhere"
    return "last seen" if position.is_running or position.death else "finished after"


def _wording(
    waiting: Mapping[int, Stall], absent: set[int], mismatch: str | None, waited: int
) -> tuple[str, str]:
    same_calls = (
        "Make every rank call the same collectives in the same order: look for a branch on the rank"
        " or on the data, and for uneven batches, which DDP's `join()` handles."
    )
    if mismatch:
        return f"The ranks waited {format_duration(waited)} for each other: {mismatch}.", same_calls
    subject = _who_waited(waiting, waited)
    if absent:
        return (
            f"{subject}, and {describe_ranks(absent)} had not arrived.",
            f"See why {describe_ranks(absent)} stopped at this line, or skipped the collective."
            " If the work there is meant to take this long, raise the group's timeout.",
        )
    if len(set(map(_name, waiting.values()))) > 1 or not all(
        map(pending_collective, waiting.values())
    ):
        return f"{subject}, so none can go on.", same_calls
    return (
        f"{subject}, although every rank had arrived.",
        "Look at the network and the devices: NCCL_DEBUG=INFO shows what NCCL is waiting for.",
    )


def _who_waited(waiting: Mapping[int, Stall], waited: int) -> str:
    names = list(dict.fromkeys(map(_name, waiting.values())))
    ranks = describe_ranks(waiting).capitalize()
    return f"{ranks} waited {format_duration(waited)} in {' and '.join(names[:3])}"


def _name(stall: Stall) -> str:
    pending = pending_collective(stall)
    if not pending:
        return stall.call
    inputs = f" of {', '.join(pending.inputs)}" if pending.inputs else ""
    return f"{pending.kind}{inputs} (number {pending.sequence} of group {pending.group})"
