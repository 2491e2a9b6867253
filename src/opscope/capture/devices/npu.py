"""Ascend NPUs, through torch_npu's allocator history."""

from __future__ import annotations

import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from opscope.capture import patches
from opscope.capture.devices import cann, history
from opscope.capture.devices.common import FEATURES, Rows, feature_rows, note_card, on_first_use
from opscope.capture.faults import say_once
from opscope.capture.session import Session

_PROVIDER = "Ascend NPU"
_MISSING = {"crash_proof": "blocks are read from the allocator's history, at steps and in batches"}


def features() -> Rows:
    reason = _why_unavailable()
    rows = feature_rows(_PROVIDER, dict.fromkeys(FEATURES, reason) if reason else _MISSING)
    return rows + cann.features(expected=bool(find_spec("torch_npu")))


def _why_unavailable() -> str:
    if not find_spec("torch_npu"):
        return "torch_npu is not installed"
    try:
        return "" if import_module("torch_npu").npu.is_available() else "torch_npu finds no device"
    except Exception as error:  # it raises many kinds when CANN is missing or does not match
        return f"torch_npu did not load: {error}"


def attach(session: Session) -> None:
    if "torch_npu" in sys.modules and hasattr(torch, "npu"):
        _wait_for_use(session, torch.npu)
    elif find_spec("torch_npu"):
        _wait_for_import(session)


def _wait_for_import(session: Session) -> None:
    """torch imports it unless TORCH_DEVICE_BACKEND_AUTOLOAD=0 leaves that to the program."""

    def on_registration(device_type: str, module: Any) -> None:
        if device_type == "npu":
            _wait_for_use(session, module)

    patches.after(session, torch, "_register_device_module", on_registration)


def _wait_for_use(session: Session, runtime: Any) -> None:
    on_first_use(session, runtime, partial(_start, session, runtime))


def _start(session: Session, runtime: Any) -> None:
    for index in range(runtime.device_count()):
        note_card(session, f"npu:{index}", "ASCEND_RT_VISIBLE_DEVICES")
    missing = _MISSING
    try:
        history.follow(session, history.Allocator("npu", runtime, sys.modules["torch_npu"]._C))
    except history.Unsupported as error:
        say_once(f"NPU memory is approximate, and lacks reserved memory and OOMs: {error}")
        missing = dict.fromkeys(FEATURES, str(error))
    session.add_features(feature_rows(_PROVIDER, missing) + cann.features(expected=True))
