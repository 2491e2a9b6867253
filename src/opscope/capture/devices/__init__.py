"""Device adapters.

Each has `features()`, for what it could record on this machine, and `attach(session)`, which
records the device from the program's first use of it and must not initialise it. The engines
follow any other device's storages through operators, with no help from here.
"""

from __future__ import annotations

from opscope.capture.devices import cuda, npu, xpu
from opscope.capture.devices.common import Rows
from opscope.capture.faults import contained
from opscope.capture.session import Session
from opscope.common.features import Feature, negotiate


def attach(session: Session) -> None:
    contained(cuda.attach)(session)
    contained(npu.attach)(session)
    contained(xpu.attach)(session)


def features() -> Rows:
    message = "approximate: from an operator's first sight of a storage until it is found gone"
    offered = Feature("storage_lifetimes", component="opscope", message=message)
    others = negotiate("other devices", [offered], {offered.name: "1"})
    return cuda.features() + npu.features() + xpu.features() + others
