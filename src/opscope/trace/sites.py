"""Where in the program something happened."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opscope.common.paths import Owner, owner


class Frame(NamedTuple):
    file: str
    line: int
    function: str = ""


# Heads a workspace's stack. It serves every later line too, so the one that made it is not charged.
WORKSPACE_FRAME = Frame("<cuBLAS workspace>", 0)


class Site(NamedTuple):
    stack: tuple[Frame, ...] = ()  # innermost first
    module: str = ""  # the nn.Module's path; in backward, that of the forward operator
    scope: str = ""  # the open `opscope.scope` names, joined by "/"
    node: str = ""  # the autograd node being run, such as "MulBackward0"; empty outside backward
    forward: tuple[Frame, ...] = ()  # in backward, the stack that made the node

    @property
    def location(self) -> Frame | None:
        """The user's line to look at. In backward that is the forward line, unless theirs runs."""
        return user_frame(self.call_path) or user_frame(self.stack)

    @property
    def call_path(self) -> tuple[Frame, ...]:
        """The stack to blame. In backward, the forward stack takes the place of the caller's."""
        return self.run_by_node + self.forward if self.forward else self.stack

    @property
    def run_by_node(self) -> tuple[Frame, ...]:
        """The frames of a custom Function's backward, a checkpoint's recomputation or a hook."""
        for depth, frame in enumerate(self.stack):
            if frame.function == "_engine_run_backward":
                return self.stack[:depth]
        # Either the program called the engine itself, or this is a device's thread alone.
        roots = {(frame.file, frame.function) for frame in self.stack[-1:] + self.forward[-1:]}
        return () if len(roots) == 1 else self.stack

    @property
    def library_location(self) -> Frame | None:
        """The innermost line outside torch, where that is in a library that the user called."""
        frame = next((f for f in self.call_path if owner(f.file) != Owner.RUNTIME), None)
        return frame if frame != self.location else None


def user_frame(stack: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the user's code, or else of a library other than torch."""
    best = min(stack, key=lambda frame: owner(frame.file), default=None)
    return best if best and owner(best.file) != Owner.RUNTIME else None
