"""Find the user's line on the running stack."""

from __future__ import annotations

import dis
import sys
from functools import lru_cache
from types import CodeType, FrameType

from opscope.common.paths import OPSCOPE_FOLDER, Owner, owner

Line = tuple[str, int]

_DISPATCH = ("_ops.py", "_compile.py", "eval_frame.py")  # between a dispatch mode and its caller
_BEFORE_CALL = ("PRECALL", "PUSH_NULL", "EXTENDED_ARG")


def _user_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost frame of the user's code, or else of a library other than torch."""
    frame, library = frame or sys._getframe(1), None
    while frame:
        whose = owner(frame.f_code.co_filename)
        if whose == Owner.USER:
            return frame
        if whose == Owner.LIBRARY:
            library = library or frame
        frame = frame.f_back
    return library


def user_line(frame: FrameType | None = None) -> Line | None:
    found = _user_frame(frame)
    return (found.f_code.co_filename, found.f_lineno or 0) if found else None


def calling_frame() -> FrameType:
    """That of the code that called the operator, be it torch's own."""
    frame = sys._getframe(1)
    while frame.f_back:
        file = frame.f_code.co_filename
        if not file.startswith(OPSCOPE_FOLDER) and not file.endswith(_DISPATCH):
            break
        frame = frame.f_back
    return frame


def called_method() -> str | None:
    """The name in the `x.name()` that ran the operator. None for any other kind of call."""
    frame = calling_frame()
    return _method_called_at(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=256)
def _method_called_at(code: CodeType, offset: int) -> str | None:
    earlier = [s for s in dis.get_instructions(code) if s.offset < offset]
    last = next((step for step in reversed(earlier) if step.opname not in _BEFORE_CALL), None)
    return last.argval if last and last.opname in ("LOAD_METHOD", "LOAD_ATTR") else None
