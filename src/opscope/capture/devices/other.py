"""Any other device. The engines follow its storages through operators, with no help from here."""

from __future__ import annotations

from opscope.capture.devices.common import Rows
from opscope.capture.session import Session
from opscope.common.features import Feature, negotiate


def features() -> Rows:
    message = "approximate: from an operator's first sight of a storage until it is found gone"
    offered = Feature("storage_lifetimes", component="opscope", message=message)
    return negotiate("other devices", [offered], {offered.name: "1"})


def attach(session: Session) -> None:
    pass
