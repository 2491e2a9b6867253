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
from opscope.common.features import own_features


def attach(session: Session) -> None:
    contained(cuda.attach)(session)
    contained(npu.attach)(session)
    contained(xpu.attach)(session)


def features() -> Rows:
    message = "approximate: from an operator's first sight of a storage until it is found gone"
    others = own_features("other devices", {"storage_lifetimes": message}, {})
    return cuda.features() + npu.features() + xpu.features() + others
