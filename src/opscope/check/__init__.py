"""Watch and the checker: rules that need live values, so they run in the user's process."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opscope.capture.session import Session


def attach(session: Session) -> None:
    """Apply the rules and the watch windows that the session's settings ask for."""
