"""Take steps from the program's optimizer, and tag what optimizers hold."""

from __future__ import annotations

import sys
import weakref
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from opscope.capture import patches
from opscope.capture.faults import contained
from opscope.capture.session import Session
from opscope.log.notes.program import OptimizerMade


def attach(session: Session) -> None:
    steps = _Steps(session)
    session.on_stop.append(steps.finish)
    handle = register_optimizer_step_post_hook(steps.after_step)
    session.cleanup.callback(handle.remove)
    patches.after(session, Optimizer, "__init__", steps.after_init)


class _Steps:
    """With several optimizers, one leads: a step ends when it steps.

    Another takes over by stepping twice without it. Unless that one was already part of each step,
    the first of the two ended a step as well.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._any_made = False
        self._leader: weakref.ref[Optimizer] | None = None
        self._others: set[int] = set()  # those that have stepped since the leader
        self._earlier_others: set[int] = set()  # those that stepped in the step before
        self._newcomer = False  # whether one has taken its first step since an established leader
        self._counts: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    def after_init(self, /, *args: Any, **kwargs: Any) -> None:
        if not (torch.compiler.is_compiling() or self._any_made or self._session.closed):
            self._any_made = True
            self._session.write_note(OptimizerMade())

    def after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and not _inside_another_step():
            self._count(optimizer)

    @contained
    def _count(self, optimizer: Optimizer) -> None:
        count = self._counts[optimizer] = self._counts.get(optimizer, 0) + 1
        if not count & (count - 1):  # state seldom moves, so look at steps 1, 2, 4, 8...
            tag_state(self._session, optimizer)
        leader = self._leader() if self._leader else None
        if leader is not None and leader is not optimizer and id(optimizer) not in self._others:
            self._others.add(id(optimizer))
            self._newcomer |= count == 1 and self._counts[leader] > 1
            if id(optimizer) not in self._earlier_others:
                self._session.note_possible_end()
            return
        if leader is not optimizer:
            self._session.confirm_possible_end()
        self._leader = weakref.ref(optimizer)
        self._earlier_others, self._others, self._newcomer = self._others, set(), False
        self._session.end_step("optimizer")

    def finish(self) -> None:
        """One call of L-BFGS after Adam, say, is a step although nothing follows it."""
        if self._newcomer:
            self._session.confirm_possible_end()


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
            module = session.tag(parameter, "parameter")
            session.tag(optimizer.state.get(parameter), "optimizer_state", module)
