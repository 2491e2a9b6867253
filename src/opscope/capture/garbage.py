"""Give the frees that the garbage collector makes a scope of their own."""

from __future__ import annotations

import gc
from functools import partial
from typing import Any

from opscope.capture.session import Session
from opscope.log.notes.uses import COLLECTOR_SCOPE


def attach(session: Session) -> None:
    if session.engine_name != "native":
        return
    native: Any = session.engine
    callback = partial(native.on_collection, session.files.label(COLLECTOR_SCOPE))
    gc.callbacks.append(callback)

    @session.cleanup.callback
    def remove() -> None:
        gc.callbacks[:] = [each for each in gc.callbacks if each is not callback]
