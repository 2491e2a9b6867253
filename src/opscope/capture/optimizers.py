"""Take steps from the program's optimizer, and tag what optimizers hold."""

from __future__ import annotations

import sys
import weakref
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from opscope.capture.engine import Block
from opscope.capture.faults import contained
from opscope.capture.session import Session


def attach(session: Session) -> None:
    handle = register_optimizer_step_post_hook(_Steps(session).after_step)
    session.cleanup.callback(handle.remove)


class _Steps:
    """With several optimizers, one leads: a step ends when it steps."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._leader: weakref.ref[Optimizer] | None = None
        self._others: set[int] = set()  # those that have stepped since the leader
        self._counts: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    def after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and not _inside_another_step():
            self._count(optimizer)

    @contained
    def _count(self, optimizer: Optimizer) -> None:
        count = self._counts[optimizer] = self._counts.get(optimizer, 0) + 1
        if not count & (count - 1):  # state seldom moves, so look at steps 1, 2, 4, 8...
            tag_state(self._session, optimizer)
        leader = self._leader() if self._leader else None
        if leader is None or leader is optimizer or id(optimizer) in self._others:
            self._leader = weakref.ref(optimizer)
            self._others.clear()
            self._session.end_step("optimizer")
        else:
            self._others.add(id(optimizer))


def _inside_another_step() -> bool:
    """As when a subclass calls `super().step()`, or one optimizer wraps another."""
    wrapper = sys._getframe(2)
    frame = wrapper.f_back
    while frame and frame.f_code is not wrapper.f_code:
        frame = frame.f_back
    return frame is not None


def tag_state(session: Session, optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            session.tag(parameter, "parameter")
            block = session.engine.block_of(parameter)
            module = Block(*block).module if block else 0
            session.tag(optimizer.state.get(parameter), "optimizer_state", module)
