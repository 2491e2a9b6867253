"""Learn of calls that torch and the standard library offer no hook for."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import TYPE_CHECKING, Any

from opscope.capture.faults import contained

if TYPE_CHECKING:
    from opscope.capture.session import Session


class _ModuleFunction:
    """Stands in for a module's function, and is pickled as that function.

    A plain wrapper is pickled only while it is the module's attribute. A program can hold it for
    longer: after the stop, or in a forked child, which has wrappers of its own.
    """

    def __init__(self, wrapper: Callable[..., Any], original: Any, path: str) -> None:
        functools.update_wrapper(self, original, updated=())
        self._wrapper, self._path = wrapper, path

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._path,)


def replace(session: Session, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    """Put `wrap(original)` in a function's place while the session lasts, if there is one."""
    install(session.cleanup, owner, name, wrap)


def install(cleanup: ExitStack, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    original = getattr(owner, name, None)
    if original is None:
        return
    wrapper: Callable[..., Any]
    if isinstance(owner, ModuleType):
        wrapper = _ModuleFunction(wrap(original), original, f"{owner.__name__}:{name}")
    else:
        wrapper = functools.wraps(original)(wrap(original))
    inherited = name not in vars(owner)

    def restore() -> None:
        if getattr(owner, name) is not wrapper:  # someone has wrapped it in turn
            return
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    setattr(owner, name, wrapper)
    cleanup.callback(restore)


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
