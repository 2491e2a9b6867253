"""Have native/escapes.h note the blocks whose pointers leave torch."""

from __future__ import annotations

from typing import Any

import torch

from opscope.capture.session import Session

# Triton and `__cuda_array_interface__` both call `data_ptr`.
_METHODS = ("data_ptr", "const_data_ptr", "numpy", "untyped_storage")
_FUNCTIONS = ("_to_dlpack", "_to_dlpack_versioned")
_BYTES_A_NOTE = 1024  # several times its size, so that these leave room for other notes


def attach(session: Session) -> None:
    if session.engine_name != "native":
        return
    exits = [getattr(torch._C.TensorBase, name, None) for name in _METHODS]
    exits += [getattr(torch._C, name, None) for name in _FUNCTIONS]
    native: Any = session.engine
    with session.muted():
        sample = torch.empty(0, device="cpu")
    native.watch_escapes(exits, sample, session.files.quota_bytes // _BYTES_A_NOTE)
    session.cleanup.callback(native.unwatch_escapes)
