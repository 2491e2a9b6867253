"""Where in the program something happened."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from opscope.common.paths import Owner, is_generated, owner


class Frame(NamedTuple):
    file: str
    line: int
    function: str = ""


# Heads a workspace's stack. It serves every later line too, so the one that made it is not charged.
WORKSPACE_FRAME = Frame("<cuBLAS workspace>", 0)

_RUNS_BACKWARD = "_engine_run_backward"  # torch's function that calls autograd's engine
# A library's helpers: their caller says more about what the memory is for.
_HELPERS = re.compile(r"(?<!generation/)util(?:s|ities)[/.]|/(?:activations|functional)[/.]")


class Site(NamedTuple):
    stack: tuple[Frame, ...] = ()  # innermost first
    module: str = ""  # the nn.Module's path; in backward, that of the forward operator
    scope: str = ""  # the open `opscope.scope` names, joined by "/"
    node: str = ""  # the autograd node being run, such as "MulBackward0"; empty outside backward
    forward: tuple[Frame, ...] = ()  # in backward, the stack that made the node
    submitter: tuple[Frame, ...] = ()  # the stack on the thread that gave this one its work
    compiled: tuple[Frame, ...] = ()  # in generated code, the frames that its line stands for

    @property
    def location(self) -> Frame | None:
        """The user's line to look at. In backward that is the forward line, unless theirs runs."""
        return user_frame(self.call_path) or user_frame(self.stack)

    @property
    def in_backward(self) -> bool:
        """What autograd allocates or frees between two nodes shows only in the stack."""
        return bool(self.node or (self.stack and self.stack[0].function == _RUNS_BACKWARD))

    @property
    def call_path(self) -> tuple[Frame, ...]:
        """The stack to blame. In backward, the forward stack takes the place of the caller's."""
        own = self.run_by_node + self.forward if self.forward else self.stack + self.submitter
        return self.compiled + own

    @property
    def run_by_node(self) -> tuple[Frame, ...]:
        """The frames of a custom Function's backward, a checkpoint's recomputation or a hook."""
        for depth, frame in enumerate(self.stack):
            if frame.function == _RUNS_BACKWARD:
                return self.stack[:depth]
        # Either the program called the engine itself, or this is a device's thread alone.
        roots = {(frame.file, frame.function) for frame in self.stack[-1:] + self.forward[-1:]}
        return () if len(roots) == 1 else self.stack

    @property
    def optimizer_location(self) -> Frame | None:
        """The innermost line, if it is in one of torch's optimizers."""
        return next((frame for frame in self.stack[:1] if "/torch/optim/" in frame.file), None)

    @property
    def library_location(self) -> Frame | None:
        """The innermost telling line outside torch, if it is in a library that the user called."""
        location = self.location
        called = takewhile(lambda frame: frame != location, self.call_path)
        frames = [frame for frame in called if owner(frame.file) == Owner.LIBRARY]
        return min(frames, key=lambda frame: bool(_HELPERS.search(frame.file)), default=None)


def user_frame(stack: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the user's code, or else of a library other than torch."""
    program = stack[-1].file if stack else ""  # under `python -c`, generated code is the user's

    def distance(frame: Frame) -> tuple[Owner, bool]:
        generated = is_generated(frame.file) and frame.file != WORKSPACE_FRAME.file
        least = Owner.LIBRARY if generated and frame.file != program else Owner.USER
        return max(owner(frame.file), least), generated

    best = min(stack, key=distance, default=None)
    return best if best and owner(best.file) != Owner.RUNTIME else None
