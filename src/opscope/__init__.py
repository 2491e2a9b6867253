"""A flight recorder and memory debugger for PyTorch."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from opscope.common.errors import OpscopeError

if TYPE_CHECKING:
    from opscope.api.recording import label, mark, record, scope, start, step, stop
    from opscope.api.results import load
    from opscope.capture.hooks.op_hook import OpHook
    from opscope.check import CheckError
    from opscope.check.watch import unwatch, watch

__version__ = "0.1.0"
__all__ = [
    "CheckError",
    "OpHook",
    "OpscopeError",
    "label",
    "load",
    "mark",
    "record",
    "scope",
    "start",
    "step",
    "stop",
    "unwatch",
    "watch",
]

# Imported on first use: reading must not import torch, and recording must not need NumPy.
_HOMES = {
    "load_ipython_extension": "opscope.integrations.notebook",
    "load": "opscope.api.results",
    "OpHook": "opscope.capture.hooks.op_hook",
    "CheckError": "opscope.check",
    **dict.fromkeys(("watch", "unwatch"), "opscope.check.watch"),
    **dict.fromkeys(
        ("record", "start", "stop", "step", "mark", "scope", "label"), "opscope.api.recording"
    ),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'opscope' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)


if "IPython" in sys.modules:  # so that `%%opscope` needs no `%load_ext`
    import_module("opscope.integrations.notebook").register_if_running()
