"""Find what holds memory that piles up, while it piles up. docs/leaks.md describes the notes."""

from __future__ import annotations

from opscope.capture.holders.schedule import Schedule
from opscope.capture.session import Session


def attach(session: Session) -> None:
    schedule = Schedule(session)
    session.requests["holders"] = schedule.on_growth
    session.on_step.append(schedule.on_step)
    session.on_stop.append(schedule.on_stop)
