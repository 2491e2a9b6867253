"""Which rank died first, and which only followed it."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from opscope.analysis.postmortem.endings import Raised, raised, signal_name
from opscope.analysis.results import Place, place
from opscope.log.notes.process import Ended
from opscope.trace.model import Trace
from opscope.trace.notes import notes_of

_TOGETHER_NS = 10**9
_REQUESTS_TO_STOP = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# A launcher's last resort, and how NCCL's watchdog gives up on a peer.
_AMBIGUOUS = (signal.SIGKILL, signal.SIGABRT, *_REQUESTS_TO_STOP)
_PEER_ERRORS = ("DistNetworkError", "DistStoreError")
_PEER_MESSAGES = re.compile(
    r"(closed|reset) by (remote )?peer|gloo.*(timed out|read error|broken pipe|connect)"
    r"|remote process exited|ncclRemoteError|[NH]CCL communicator was aborted"
    r"|collective operation timeout|failed to pass monitoredBarrier",
    re.IGNORECASE | re.DOTALL,
)


class Blame(IntEnum):
    OWN = 0  # nothing that another rank does would end it so
    UNCLEAR = 1  # the cause if it came first
    PEER = 2  # it failed to communicate
    STOPPED = 3  # it was told to stop


@dataclass(eq=False)
class Death:
    blame: Blame
    how: str  # as in "killed by SIGKILL"
    time_ns: int | None  # None if nobody saw it
    location: Place | None = None
    # Set by `order_deaths`.
    was_first: bool = False
    followed: bool = False


def death_of(trace: Trace) -> Death | None:
    """How the main process of a rank failed, if it did."""
    if not trace.is_recording:  # a cut file says nothing of its program
        return None
    process, status = trace.processes[0], trace.processes[0].exit_status
    if process.state != "running" and (error := raised(trace, 0)):
        return _by_exception(error)
    if process.state != "died" and not status:
        return None
    number = -status if status and status < 0 else None
    # A recorded launcher notes when each rank ended, and whether it had stopped that rank itself.
    ended = next(reversed(notes_of(trace, Ended, 0)), None)
    was_stopped = ended.data.stopped if ended else number in _REQUESTS_TO_STOP
    if was_stopped:
        blame = Blame.STOPPED
    else:
        blame = Blame.OWN if number and number not in _AMBIGUOUS else Blame.UNCLEAR
    how = f"exited with status {status}" if status else "ended without closing its log"
    closed_ns = process.end_ns if process.state == "finished" else None
    time_ns = closed_ns or (ended.time_ns if ended else None)
    return Death(blame, f"was killed by {signal_name(number)}" if number else how, time_ns)


def _by_exception(error: Raised) -> Death:
    if error.type in ("KeyboardInterrupt", "SignalException"):
        blame = Blame.STOPPED
    elif error.type in _PEER_ERRORS or (
        error.type in ("RuntimeError", "DistBackendError") and _PEER_MESSAGES.search(error.message)
    ):
        blame = Blame.PEER
    else:
        blame = Blame.OWN
    return Death(blame, f"raised {error.type}", error.time_ns, place(error.location))


def order_deaths(deaths: Sequence[Death]) -> None:
    """Of one attempt's dead ranks, mark the first, if that can be told, and those that followed."""
    suspects = [death for death in deaths if death.blame <= Blame.UNCLEAR]
    suspects = suspects or [death for death in deaths if death.blame == Blame.PEER]
    if not suspects:  # the job was stopped from outside
        return
    timed = [death for death in suspects if death.time_ns is not None]
    first = min(timed or suspects, key=lambda death: death.time_ns or 0)
    is_certain = len(suspects) in (1, len(timed)) or (timed and first.blame == Blame.OWN)
    if not is_certain:
        for death in deaths:
            death.followed = death not in suspects
        return
    first.was_first = True
    for death in deaths:
        alike = (death.blame, death.how) == (first.blame, first.how)
        gap = (death.time_ns or 0) - (first.time_ns or 0)
        death.followed = death.blame != Blame.OWN and not (alike and gap < _TOGETHER_NS)
