"""Watch and the checker: rules that need live values, so they run in the user's process."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opscope.capture.session import Session


class CheckError(RuntimeError):
    """In strict mode, raised in the program right after the operator that broke a rule."""

    kind = ""  # the rule's name


def attach(session: Session) -> None:
    """Apply the rules and the watch windows that the session's settings ask for."""
    if session.settings.check:
        from opscope.check.checker import Checker

        Checker(session).start()
    if session.settings.watch:
        from opscope.check.watch import watcher_of

        watcher_of(session)
