"""Note the blocks that `torch.save` or pickle reads, which no operator shows."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from opscope.capture.engine import Block
from opscope.capture.faults import contained
from opscope.capture.session import Session
from opscope.log.notes.uses import OftenSaved, Saved

_MIN_BYTES = 1024
_BYTES_A_NOTE = 256  # four times its size, so that these take a quarter of the definitions' share


class _Saves:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._notes_left = session.files.quota_bytes // _BYTES_A_NOTE
        self._sites: set[int] = set()

    def note(self, storage: torch.UntypedStorage) -> None:
        session = self._session
        with session.muted():
            if storage.nbytes() < _MIN_BYTES or storage.device.type == "meta":
                return
            tensor = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            found = session.engine.block_of(tensor)
        if not found:
            return
        block = Block(*found)
        if self._notes_left:
            self._notes_left -= 1
            session.write_note(Saved(block.serial))
        elif block.site not in self._sites:  # notes are never dropped, so one must do for a line
            self._sites.add(block.site)
            session.write_note(OftenSaved(), block.site)


_Observer = Callable[[torch.UntypedStorage], None]
_observers: list[_Observer] = []


def attach(session: Session) -> None:
    observe(session, _Saves(session).note)


def observe(session: Session, observer: _Observer) -> None:
    """Give it each storage that `torch.save` or pickle reads, while the session lasts."""
    _register()
    _observers.append(observer)
    session.cleanup.callback(_observers.remove, observer)


@cache
def _register() -> None:
    # torch asks each tagger in turn where a storage is, until one answers. This one never does.
    torch.serialization.register_package(-sys.maxsize, _note, lambda storage, location: None)


@contained
def _note(storage: Any) -> None:
    for observer in _observers:
        observer(getattr(storage, "_untyped_storage", storage))
