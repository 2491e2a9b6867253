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
_sessions: list[Session] = []


def attach(session: Session) -> None:
    _register()
    _sessions.append(session)
    session.cleanup.callback(_sessions.remove, session)


@cache
def _register() -> None:
    # torch asks each tagger in turn where a storage is, until one answers. This one never does.
    torch.serialization.register_package(-sys.maxsize, _note, lambda storage, location: None)


@contained
def _note(storage: Any) -> None:
    for session in _sessions:
        with session.muted():
            untyped = getattr(storage, "_untyped_storage", storage)
            if untyped.nbytes() < _MIN_BYTES or untyped.device.type == "meta":
                return
            tensor = torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped)
            block = session.engine.block_of(tensor)
        if block:
            session.note("saved", {"serial": Block(*block).serial})
