"""Note the blocks that `torch.save` and pickle read, which they do without running an operator."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import torch

from opscope.capture.engine import Block
from opscope.capture.faults import contained
from opscope.capture.session import Session

_MIN_BYTES = 1024
_BYTES_A_NOTE = 256  # four times its size, so that these take a quarter of the definitions' share


class _Saves:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._notes_left = session.part.volume_bytes // _BYTES_A_NOTE
        self._sites: set[int] = set()

    def note(self, storage: Any) -> None:
        session = self._session
        with session.muted():
            untyped = getattr(storage, "_untyped_storage", storage)
            if untyped.nbytes() < _MIN_BYTES or untyped.device.type == "meta":
                return
            tensor = torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped)
            found = session.engine.block_of(tensor)
        if not found:
            return
        block = Block(*found)
        if self._notes_left:
            self._notes_left -= 1
            session.note("saved", {"serial": block.serial})
        elif block.site not in self._sites:  # notes are never dropped, so one must do for a line
            self._sites.add(block.site)
            session.note("often_saved", {}, block.site)


_current: list[_Saves] = []


def attach(session: Session) -> None:
    _register()
    _current.append(_Saves(session))
    session.cleanup.callback(_current.clear)


@cache
def _register() -> None:
    # torch asks each tagger in turn where a storage is, until one answers. This one never does.
    torch.serialization.register_package(-sys.maxsize, _note, lambda storage, location: None)


@contained
def _note(storage: Any) -> None:
    for saves in _current:
        saves.note(storage)
