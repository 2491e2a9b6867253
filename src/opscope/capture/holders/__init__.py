"""Find what holds memory that grows, while it grows."""

from __future__ import annotations

from opscope.capture.holders.schedule import Schedule
from opscope.capture.holders.search import find_holders
from opscope.capture.session import Session

__all__ = ["attach", "find_holders"]


def attach(session: Session) -> None:
    schedule = Schedule(session)
    session.requests["holders"] = schedule.on_growth
    session.on_step.append(schedule.on_step)
    session.on_stop.append(schedule.on_stop)
