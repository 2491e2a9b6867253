"""Which rank of a distributed job this process is, and how the ranks that it starts end."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opscope.capture.ranks import endings, identity

if TYPE_CHECKING:
    from opscope.capture.session import Session


def attach(session: Session) -> None:
    claim = identity.attach(session)
    endings.watch_children(session)
    if session.automatic and claim.rank is not None and not claim.worker:
        endings.watch_termination(session)
