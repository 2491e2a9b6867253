"""Note how long the program waits for a DataLoader, which no operator shows."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

from torch.utils.data import dataloader

from opscope.capture import patches
from opscope.capture.faults import contained
from opscope.capture.session import Session
from opscope.log.notes.program import LoaderWait

_SHORTEST_NS = 500_000
_MOST_NOTES = 20_000  # a report reads them all, and a few steps' worth tell the typical one
_BYTES_A_NOTE = 512  # several times its size, so that these leave room for other notes


def attach(session: Session) -> None:
    if session.settings.level == "ops":
        waits = _Waits(session)
        patches.replace(session, dataloader._BaseDataLoaderIter, "__next__", waits.wrap)
        patches.replace(session, dataloader.DataLoader, "__iter__", waits.wrap)  # starts workers


class _Waits:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._notes_left = min(_MOST_NOTES, session.files.quota_bytes // _BYTES_A_NOTE)
        self._shortest_ns = 0  # the first is noted however short, to show that loaders are timed

    def wrap(self, fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def timed(loader: Any) -> Any:
            began = time.monotonic_ns()
            try:
                return fetch(loader)
            finally:
                waited = time.monotonic_ns() - began
                if waited >= self._shortest_ns and self._notes_left:
                    self._note(waited)

        return timed

    @contained
    def _note(self, waited: int) -> None:
        self._shortest_ns = _SHORTEST_NS
        self._notes_left -= 1
        if not self._session.closed:
            thread = threading.get_native_id()
            self._session.write_note(LoaderWait(waited, thread, last=not self._notes_left))
