"""How long a wait must be to count, and the long waits that a program intends."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import takewhile

from opscope.analysis.phases import phase_of_stack
from opscope.analysis.ranks.positions import (
    Position,
    awaited_kind,
    frames_of,
    pending_collective,
    place_of,
)
from opscope.common.paths import Owner, file_name, owner
from opscope.log.notes.collectives import Stall

LEAST_WAIT_NS = 3 * 10**9  # and twice as long as any earlier wait
SURE_WAIT_NS = 60 * 10**9  # until then, a running rank may be late for a reason
_LONGEST_SAVE_NS = 600 * 10**9  # or load, in which no operator need run
# In these a rank waits for a message, as a server's workers do between two requests.
_ONE_WAY = ("broadcast", "scatter", "recv")
# The modules of Python in which a program waits for its next request.
_LISTENING = ("selectors.py", "socket.py", "ssl.py", "queue.py", "queues.py", "connection.py")


def why_intended(
    positions: Mapping[int, Position], stalls: Mapping[int, Stall], absent: set[int], waited: int
) -> str | None:
    """Ranks often wait while one evaluates or saves, or until it has a request for them."""
    waiting = {rank: stall for rank, stall in stalls.items() if stall.is_waiting}
    longest_pause = min(max(LEAST_WAIT_NS, waited // 4), SURE_WAIT_NS)
    # With none absent, the threads that wait may not be the ones that work.
    for rank in sorted((absent or waiting.keys()) & stalls.keys()):
        position, stall = positions[rank], stalls[rank]
        at = place_of(position, stall)
        where = f" at {file_name(at.file)}:{at.line}" if at else ""
        phase = phase_of_stack(frames_of(stall))
        if position.last_ns > max(stall.end_ns - longest_pause, stall.begin_ns):
            return f"rank {rank} was still running operators{where}"
        if absent and phase in ("save", "load") and waited < _LONGEST_SAVE_NS:
            return f"rank {rank} was {'saving' if phase == 'save' else 'loading'}{where}"
        if absent == {rank} and phase != "data" and _is_idle_server(positions, waiting, stall):
            return f"rank {rank} had nothing to send{where}, as in a server between requests"
    return None


def _is_idle_server(
    positions: Mapping[int, Position], waiting: Mapping[int, Stall], sender: Stall
) -> bool:
    """The others wait for a message, and have had one before or its sender is listening for it."""
    if any(position.trains for position in positions.values()):
        return False
    if not all(awaited_kind(stall).startswith(_ONE_WAY) for stall in waiting.values()):
        return False
    in_python = takewhile(lambda frame: owner(frame.file) == Owner.RUNTIME, frames_of(sender))
    if any(file_name(frame.file) in _LISTENING for frame in in_python):
        return True
    return all(_may_have_had_a_message(positions[rank], stall) for rank, stall in waiting.items())


def _may_have_had_a_message(position: Position, stall: Stall) -> bool:
    kind = awaited_kind(stall)
    if stall.longest_wait_ns:
        return True
    if pending_collective(stall):
        return any(each.finished and each.kind == kind for each in stall.collectives)
    if position.calls is None:
        return True
    # The flight recorder does not list it, but the log has its operators, the awaited one included.
    way = next(way for way in _ONE_WAY if kind.startswith(way))
    return sum(count for name, count in position.calls.items() if name.startswith(way)) > 1
