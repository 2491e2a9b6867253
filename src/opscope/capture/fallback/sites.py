"""Finds the site of an event: its stack, module and scope, and in backward its forward site."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType

import torch

from opscope.capture.fallback.log import Log
from opscope.common.paths import CAPTURE_FOLDER

_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
_WRAPPERS = ("_compile.py", "eval_frame.py")  # they keep `torch.compile` out of our functions
_FORWARD_SITES = 1 << 18

_Stack = tuple[tuple[str, int, str], ...]  # files, lines and functions, innermost first


class _Thread(threading.local):
    scope = 0

    def __init__(self) -> None:
        self.linked = torch._C._autograd._get_sequence_nr()


class Sites:
    def __init__(self, log: Log, name_modules: Callable[[], None]) -> None:
        self._log, self._name_modules = log, name_modules
        self.modules: dict[int, int] = {}
        self._stacks: dict[_Stack, int] = {}
        self.thread = _Thread()
        # A node does not tell Python which thread made it, so threads share these numbers.
        self.forward: dict[int, int] = {}

    def current(self, may_name_modules: bool = True) -> int:
        intern = self._log.intern
        stack, called, ours = [], None, True
        frame: FrameType | None = sys._getframe(1)
        while frame:
            code = frame.f_code
            ours = code.co_filename.startswith(CAPTURE_FOLDER) or (
                ours and code.co_filename.endswith(_WRAPPERS)
            )
            if not ours:
                stack.append((code.co_filename, frame.f_lineno or 0, code.co_name))
            if called is None and code is _MODULE_CALL:
                called = id(frame.f_locals.get("self"))
            frame = frame.f_back
        if called and called not in self.modules and may_name_modules:
            self._name_modules()
        node_name = forward = 0
        if (node := torch._C._current_autograd_node()) is not None:
            node_name = intern("string", node.name())
            forward = self.forward.get(node._sequence_nr(), 0)
        module = self.modules.get(called or 0, 0)
        return intern(
            "site", self.intern_stack(tuple(stack)), module, self.thread.scope, node_name, forward
        )

    def intern_stack(self, stack: _Stack) -> int:
        if stack not in self._stacks:
            intern, frame = self._log.intern, 0
            for file, line, function in reversed(stack):
                frame = intern(
                    "frame", frame, intern("string", file), line, intern("string", function)
                )
            self._stacks[stack] = frame
        return self._stacks[stack]

    def link_new_nodes(self, site: int) -> bool:
        """Give `site` to the autograd nodes made since the last call. True if there were any."""
        first, end = self.thread.linked, torch._C._autograd._get_sequence_nr()
        for number in range(first, end):
            self.forward[number] = site
            self.forward.pop(number - _FORWARD_SITES, None)
        self.thread.linked = end
        return end > first
