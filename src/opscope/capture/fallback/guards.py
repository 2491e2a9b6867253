"""Keep `torch.compile` from compiling again at every call under a dispatch mode.

Before 2.10, torch takes the modes away while it compiles. So its guards expect tensors without the
dispatch key that a mode adds, and never pass. Here they are built under a mode that does nothing.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch.utils import _python_dispatch as modes


class _Idle(modes.TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


class _Compiling(threading.local):
    under_mode = False


@cache
def allow_for(mode_class: type) -> None:
    if torch.__version__ >= "2.10":  # it compares as a version, and not as text
        return
    compiler: Any = import_module("torch._dynamo.convert_frame")
    compiling, idle = _Compiling(), _Idle()
    disable_modes, build_guards = compiler._disable_current_modes, compiler.CheckFunctionManager

    @contextlib.contextmanager
    def disable_and_note_modes() -> Iterator[None]:
        with disable_modes() as disabled:
            compiling.under_mode = any(isinstance(mode, mode_class) for mode in disabled)
            yield

    def build_guards_under_mode(*args: Any, **kwargs: Any) -> Any:
        with idle if compiling.under_mode else contextlib.nullcontext():
            return build_guards(*args, **kwargs)

    compiler._disable_current_modes = disable_and_note_modes
    compiler.CheckFunctionManager = build_guards_under_mode
