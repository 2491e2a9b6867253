"""Which rank died first, and which only followed it."""

from __future__ import annotations

import re
import signal
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from opscope.analysis.postmortem.scene import Raised, raised, signal_name
from opscope.analysis.results import Place, place
from opscope.trace.model import Trace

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


@dataclass(frozen=True)
class Death:
    blame: Blame
    how: str  # as in "killed by SIGKILL"
    time_ns: int | None  # None if nobody saw it
    location: Place | None = None


def death_of(trace: Trace) -> Death | None:
    """How the main process of a rank failed, if it did."""
    if "endings" not in trace.features:  # a cut file says nothing of its program
        return None
    process, status = trace.processes[0], trace.processes[0].exit_status
    if process.state != "running" and (error := raised(trace, 0)):
        return _by_exception(error)
    if process.state != "died" and not status:
        return None
    number = -status if status and status < 0 else None
    # A recorded launcher notes when each rank ended, and whether it had stopped that rank itself.
    ended = next((n for n in reversed(trace.notes) if n.kind == "ended" and n.process == 0), None)
    if ended.data.get("stopped") if ended else number in _REQUESTS_TO_STOP:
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


def judge(deaths: Mapping[int, Death]) -> tuple[int | None, set[int]]:
    """Of one attempt's dead ranks: the first, if that can be told, and those that followed."""
    suspects = {r: d for r, d in deaths.items() if d.blame <= Blame.UNCLEAR}
    suspects = suspects or {r: d for r, d in deaths.items() if d.blame == Blame.PEER}
    if not suspects:  # the job was stopped from outside
        return None, set()
    timed = [(d.time_ns, rank) for rank, d in suspects.items() if d.time_ns is not None]
    if timed and (len(timed) == len(suspects) or deaths[min(timed)[1]].blame == Blame.OWN):
        first = min(timed)[1]
    elif len(suspects) == 1:
        (first,) = suspects
    else:
        return None, deaths.keys() - suspects.keys()

    def is_cause(death: Death) -> bool:
        alike = (death.blame, death.how) == (deaths[first].blame, deaths[first].how)
        gap = (death.time_ns or 0) - (deaths[first].time_ns or 0)
        return death.blame == Blame.OWN or (alike and gap < _TOGETHER_NS)

    return first, {rank for rank, death in deaths.items() if not is_cause(death)}
