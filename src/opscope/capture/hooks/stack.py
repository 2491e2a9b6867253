"""Find the user's line on the running stack."""

from __future__ import annotations

import os
import sys
from types import FrameType

from opscope._paths import Owner, owner

Line = tuple[str, int]

_OPSCOPE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_DISPATCH = ("_ops.py", "_compile.py", "eval_frame.py")  # between a dispatch mode and its caller


def user_frame(frame: FrameType | None = None) -> FrameType | None:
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
    found = user_frame(frame)
    return (found.f_code.co_filename, found.f_lineno or 0) if found else None


def calling_frame() -> FrameType:
    """That of the code that called the operator, be it torch's own."""
    frame = sys._getframe(1)
    while frame.f_back:
        file = frame.f_code.co_filename
        if not file.startswith(_OPSCOPE) and not file.endswith(_DISPATCH):
            break
        frame = frame.f_back
    return frame
