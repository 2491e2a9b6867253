"""Learn of calls that torch and the standard library offer no hook for."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from opscope.capture.faults import contained

if TYPE_CHECKING:
    from opscope.capture.session import Session


def replace(session: Session, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    """Put `wrap(original)` in a function's place while the session lasts, if there is one."""
    original = getattr(owner, name, None)
    if original is None:
        return
    wrapper = functools.wraps(original)(wrap(original))
    if not isinstance(owner, type):
        wrapper.__module__ = owner.__name__  # so that pickle finds it

    def restore() -> None:
        if getattr(owner, name) is wrapper:  # else someone has wrapped it in turn
            setattr(owner, name, original)

    setattr(owner, name, wrapper)
    session.cleanup.callback(restore)


def after(session: Session, owner: Any, name: str, observe: Callable[..., None]) -> None:
    """Give `observe` the arguments of each call that has returned."""
    guarded = contained(observe)

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def observed(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            guarded(*args, **kwargs)
            return result

        return observed

    replace(session, owner, name, wrap)
