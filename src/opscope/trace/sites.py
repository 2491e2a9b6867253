"""Where in the program something happened."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opscope.common.paths import Owner, owner


class Frame(NamedTuple):
    file: str
    line: int
    function: str = ""


class Site(NamedTuple):
    stack: tuple[Frame, ...] = ()  # innermost first
    module: str = ""  # the nn.Module's path; in backward, that of the forward operator
    scope: str = ""  # the open `opscope.scope` names, joined by "/"
    node: str = ""  # the autograd node being run, such as "MulBackward0"; empty outside backward
    forward: tuple[Frame, ...] = ()  # in backward, the stack that made the node

    @property
    def location(self) -> Frame | None:
        """The user's line to look at: for a backward operator, its forward line."""
        return user_frame(self.forward) or user_frame(self.stack)

    @property
    def library_location(self) -> Frame | None:
        """The innermost line outside torch, where that is in a library that the user called."""
        stack = self.forward or self.stack
        frame = next((f for f in stack if owner(f.file) != Owner.RUNTIME), None)
        return frame if frame != self.location else None


def user_frame(stack: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the user's code, or else of a library other than torch."""
    best = min(stack, key=lambda frame: owner(frame.file), default=None)
    return best if best and owner(best.file) != Owner.RUNTIME else None
