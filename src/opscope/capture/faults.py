"""A fault in opscope warns once, and lets the program go on."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from opscope.common.text import printable

P = ParamSpec("P")
R = TypeVar("R")

_said: set[str] = set()


def say_once(message: str, topic: str | None = None) -> None:
    if (topic or message) not in _said:
        _said.add(topic or message)
        with contextlib.suppress(OSError, ValueError):
            print(f"opscope: {printable(message)}", file=sys.stderr, flush=True)


def contained(function: Callable[P, R]) -> Callable[P, R | None]:
    """For code that runs inside the user's program. OPSCOPE_DEBUG=1 lets its exceptions out."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> R | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if os.environ.get("OPSCOPE_DEBUG"):
                raise
            name = f"{function.__module__}.{function.__qualname__}"
            say_once(f"{name} failed, so the recording may lack detail: {error!r}", name)
            return None

    return guarded
