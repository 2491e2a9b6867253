"""Note which piece of shared memory a block is, as a tensor is sent to or from another process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.multiprocessing.reductions import SharedCache

from opscope.capture import patches
from opscope.capture.engine import Block
from opscope.capture.faults import contained
from opscope.capture.session import Session
from opscope.log.notes.program import SharedMemory

_MIN_BYTES = 4096
_BYTES_A_NOTE = 256  # about three times its size, so that these leave room for other notes


def attach(session: Session) -> None:
    if session.engine_name == "native":
        patches.replace(session, SharedCache, "__setitem__", _Transfers(session).wrap)


class _Transfers:
    """The sender and the receiver both cache the storage, under the name of its file."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._notes_left = session.files.quota_bytes // _BYTES_A_NOTE

    def wrap(self, store: Callable[..., None]) -> Callable[..., None]:
        def note_and_store(cache: Any, key: Any, reference: Any) -> None:
            self._note(key, reference, dict.get(cache, key))
            store(cache, key, reference)

        return note_and_store

    @contained
    def _note(self, key: Any, reference: Any, cached: Any) -> None:
        if not self._notes_left or (cached and cached.cdata == reference.cdata):
            return
        session = self._session
        with session.muted():
            storage = torch.UntypedStorage._new_with_weak_ptr(reference.cdata)
            if storage.device.type != "cpu" or storage.nbytes() < _MIN_BYTES:
                return
            tensor = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
            session.engine.tag(tensor, 0, 0, False)  # no operator may have seen it yet
            found = session.engine.block_of(tensor)
        if found:
            session.write_note(SharedMemory(Block(*found).serial, str(key)), site=0)
            self._notes_left -= 1
            if not self._notes_left:
                session.caveat(
                    "Late in the run, a tensor that two processes held at once counts in both:"
                    " raise --max-size."
                )
