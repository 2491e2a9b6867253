"""Turns the entries of an allocator's history into records, and their frames into sites."""

from __future__ import annotations

import os
from typing import Any

from opscope.capture.devices.placing import Entry
from opscope.capture.engine import Engine

_CAPTURE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NATIVE_SOURCES = (".c", ".cc", ".cpp", ".cu", ".h")
_ACTIONS = {"alloc", "free_completed", "oom"}
_ACTIONS |= {"segment_alloc", "segment_free", "segment_map", "segment_unmap"}


class Stacks:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._sites: dict[tuple[tuple[str, int, str], ...], int] = {(): 0}

    def entries(self, trace: list[dict[str, Any]]) -> list[Entry]:
        entries = []
        known: dict[tuple[int, ...], int] = {}  # within a snapshot, equal frames are one object
        requested: dict[int, int] = {}
        for item in trace:
            action, address, frames = item["action"], item.get("addr", 0), item.get("frames", ())
            if action == "free_completed":  # it may come in the middle of some other allocation
                site = requested.pop(address, 0)
            else:
                key = tuple(map(id, frames))
                site = known[key] if key in known else known.setdefault(key, self._site(frames))
            if action == "free_requested":
                requested[address] = site
            elif action in _ACTIONS:
                entries.append(Entry(action, address, item["size"], item["stream"], site))
        return entries

    def _site(self, frames: list[dict[str, Any]]) -> int:
        kept: list[tuple[str, int, str]] = []
        for frame in frames:
            if frame["filename"].startswith(_CAPTURE):
                kept.clear()  # the Python engine ran the operator: these frames are its doing
            elif frame["line"] > 0 and not frame["filename"].endswith(_NATIVE_SOURCES):
                kept.append((frame["filename"], frame["line"], frame["name"]))
        stack = tuple(kept)
        if stack not in self._sites:
            self._sites[stack] = self._engine.site_of(stack)
        return self._sites[stack]
