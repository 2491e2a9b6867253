"""Turn a snapshot's lists of frames into sites."""

from __future__ import annotations

from typing import Any

from msgspec import convert

from opscope.formats.snapshot.layout import MAX_TEXT, StackFrame, as_list
from opscope.trace.model import Trace
from opscope.trace.sites import WORKSPACE_FRAME, Frame, Site

_WORKSPACE_MAKERS = ("at::cuda::getCurrentCUDABlasHandle", "at::cuda::getCUDABlasLtWorkspace")


class Sites:
    """Entries share their frames, and often whole lists of them, so identity finds most again."""

    def __init__(self, trace: Trace) -> None:
        self._pool = trace.sites
        self._by_list: dict[int, tuple[Frame, ...]] = {}
        self._by_frames: dict[tuple[int, ...], tuple[Frame, ...]] = {}
        self._sites: dict[tuple[int, str], int] = {}

    def of(self, frames: Any, label: Any = "") -> int:
        stack = self._stack(frames) if frames else ()
        key = id(stack), label[:MAX_TEXT] if isinstance(label, str) else ""
        if key not in self._sites:
            self._sites[key] = self._pool.add(Site(stack, scope=key[1]))
        return self._sites[key]

    def _stack(self, frames: Any) -> tuple[Frame, ...]:
        if id(frames) not in self._by_list:
            key = tuple(map(id, as_list(frames)))
            if key not in self._by_frames:
                checked = convert(frames, list[StackFrame])
                stack = tuple(
                    Frame(frame.filename[:MAX_TEXT], frame.line, frame.name[:MAX_TEXT])
                    for frame in checked
                    if frame.line and frame.line > 0  # the others are C++ without symbols
                )
                if any(frame.name.startswith(_WORKSPACE_MAKERS) for frame in checked):
                    stack = (WORKSPACE_FRAME, *stack)
                self._by_frames[key] = stack
            self._by_list[id(frames)] = self._by_frames[key]
        return self._by_list[id(frames)]
