"""Keep the garbage collector from running, in a program whose other threads do the same.

`map` makes its calls within one bytecode, so no other thread runs between them.
"""

from __future__ import annotations

import gc
import sys
from _thread import get_ident
from collections.abc import Callable
from functools import partial
from itertools import accumulate, repeat, takewhile
from operator import methodcaller
from types import FrameType
from typing import Any

_CALL = methodcaller("__call__")


def pause() -> bool:
    """Gives whether it was on. Only then may the caller turn it on again."""
    was_enabled, _ = map(_CALL, (gc.isenabled, gc.disable))
    return bool(was_enabled)


def other_threads() -> dict[int, list[FrameType]]:
    """Their frames, innermost first. Use neither `sys._current_frames` nor their `f_back`.

    Up to Python 3.11 those may collect, and freeing a tensor lets other threads run. The first then
    hangs the process with the lock on its threads, and the second reads a frame that has gone.
    """
    tops = _uncollected(sys._current_frames)
    del tops[get_ident()]  # this frame would be in a cycle, and keep its callers alive
    return {thread: _stack(top) for thread, top in tops.items()}


def _stack(top: FrameType) -> list[FrameType]:
    frames: Any = accumulate(repeat("f_back"), getattr, initial=top)
    stack: list[FrameType] = _uncollected(partial(list, takewhile(bool, frames)))
    return stack


def _uncollected(builtin: Callable[[], Any]) -> Any:
    was_enabled, _, result = map(_CALL, (gc.isenabled, gc.disable, builtin))
    if was_enabled:
        gc.enable()
    return result
