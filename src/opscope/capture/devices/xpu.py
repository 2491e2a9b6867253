"""Intel GPUs, through the tracker where torch has one. Otherwise operators are all that is seen."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import torch

from opscope.capture import engine as engines
from opscope.capture.devices import tracker
from opscope.capture.devices.common import (
    FEATURES,
    Rows,
    feature_rows,
    note_card,
    on_first_use,
    warn_approximate,
)
from opscope.capture.session import Session

_PROVIDER = "XPU"
_HEADER = Path(torch.__file__).parent / "include/c10/xpu/XPUCachingAllocator.h"


def features() -> Rows:
    """There are none unless torch was built for these devices."""
    if not torch.xpu._is_compiled():
        return []
    built = _load_tracker(engines.load().engine) if torch.xpu.is_available() else "there is no XPU"
    return feature_rows(_PROVIDER, dict.fromkeys(FEATURES, built) if isinstance(built, str) else {})


def attach(session: Session) -> None:
    if torch.xpu._is_compiled():
        on_first_use(session, torch.xpu, partial(_start, session))


def _start(session: Session) -> None:
    for index in range(torch.xpu.device_count()):
        card = torch.xpu.get_device_properties(index)
        uuid = str(getattr(card, "uuid", ""))
        note_card(session, f"xpu:{index}", "ZE_AFFINITY_MASK", uuid, card.total_memory)
    missing = {}
    if isinstance(built := _load_tracker(session.engine), str):
        missing = warn_approximate(session, "XPU", built)
    else:
        tracker.follow(session, built, "xpu", torch.xpu, torch._C)
    session.add_features(feature_rows(_PROVIDER, missing))


def _load_tracker(engine: engines.Engine) -> Any:
    """The extension, or why there is none."""
    if engine.reporter() is None:
        return tracker.NEEDS_NATIVE
    if not tracker.is_declared_in(_HEADER):
        return "this torch's XPU allocator has no tracker"
    return tracker.build("XPU", "-lc10_xpu")
