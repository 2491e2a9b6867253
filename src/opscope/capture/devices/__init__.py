"""Device adapters. Each is a module with the two functions of `Adapter`."""

from __future__ import annotations

from typing import Protocol

from opscope.capture.devices import cuda, npu, other
from opscope.capture.devices.common import Rows
from opscope.capture.faults import contained
from opscope.capture.session import Session


class Adapter(Protocol):
    def features(self) -> Rows:
        """What it could record on this machine, and why not the rest."""

    def attach(self, session: Session) -> None:
        """Record the device from the program's first use of it. This must not initialise it."""


_ADAPTERS: tuple[Adapter, ...] = (cuda, npu, other)


def attach(session: Session) -> None:
    for adapter in _ADAPTERS:
        contained(adapter.attach)(session)


def features() -> Rows:
    return [row for adapter in _ADAPTERS for row in adapter.features()]
