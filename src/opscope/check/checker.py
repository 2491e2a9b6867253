"""Run the chosen rules on each operator."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from functools import reduce
from importlib import import_module
from operator import or_
from typing import Any

from opscope.capture.faults import say_once
from opscope.capture.hooks.calls import Call, Operator, Screen
from opscope.capture.hooks.delivery import Observer
from opscope.capture.session import Session
from opscope.check.contents import is_capturing
from opscope.check.insides import Insides, inside_of
from opscope.check.rules import Rule, Stage
from opscope.check.tools import tools_of
from opscope.log.notes.checks import RULES, Scope
from opscope.log.settings import parse_steps

_Plan = tuple[list[Stage], list[Stage]]  # what to run before an operator, and after it


def _rule_class(kind: str) -> type[Rule]:
    module = import_module(f"opscope.check.rules.{kind}")
    return getattr(module, kind.title().replace("_", ""))


class Checker(Observer):
    thorough = True

    def __init__(self, session: Session) -> None:
        self._session, settings = session, session.settings
        self._tools = tools_of(session)
        self._insides = Insides(self._tools.tripwires)
        self._rules = [_rule_class(kind)(self._tools) for kind in RULES if kind in settings.check]
        self._node_stages = [rule.node_begins for rule in self._rules if rule.node_begins]
        self._steps = parse_steps(settings.check_steps) if settings.check_steps else None
        self._plans: tuple[dict[Operator, _Plan], ...] = {}, {}  # for those not chosen, and chosen
        self._errors = self._tools.journal.errors

    def start(self) -> None:
        session, settings = self._session, self._session.settings
        scope = Scope(list(settings.check), list(settings.check_ops), settings.check_steps)
        self._tools.journal.write(scope)
        if settings.check_ops or settings.check_steps:
            limits = [f"operators {', '.join(settings.check_ops)}"] if settings.check_ops else []
            limits += [f"steps {settings.check_steps}"] if settings.check_steps else []
            self._tools.journal.caveat(f"Only {' in '.join(limits)} were checked.")
        session.on_step.append(self._choose_step)
        session.on_stop.insert(0, self._finish)  # before the journal's counts
        session.cleanup.callback(self._activate, False)
        self._choose_step()

    def _choose_step(self) -> None:
        step = self._session.step
        self._activate(self._steps is None or any(step in steps for steps in self._steps))

    def _activate(self, on: bool) -> None:
        if self._tools.source.observe(self, on):
            for rule in self._rules:
                rule.activate(on)

    def _finish(self) -> None:
        for rule in self._rules:
            self._run([rule.finish])

    def begin(self, call: Call) -> None:
        if is_capturing():
            return
        chosen = self._tools.chosen(call)
        plan = self._plans[chosen].get(call.operator) or self._plan(call.operator, chosen)
        call.state[self] = plan[1]
        if call.screened is None:
            self._tools.writers.begin(call)
            self._run(plan[0], call)

    def end(self, call: Call) -> None:
        stages = call.state.get(self)
        if stages is None:
            return
        if inside := call.outer and inside_of(call.outer):
            inside.add(call)
        self._run(stages, call)
        self._tools.writers.end(call)
        if self._errors:
            self._raise()

    def node_begins(self) -> None:
        if not is_capturing():
            self._run(self._node_stages)
        if self._errors:
            self._raise()

    def screen(self, operator: Operator) -> Screen:
        chosen = self._tools.chosen(Call(operator, (), 0, None, None))
        rules = (rule for rule in self._rules if chosen or rule.follows_data)
        return reduce(or_, (rule.screen(operator) for rule in rules), Screen.NOTHING)

    def _plan(self, operator: Operator, chosen: bool) -> _Plan:
        stages = [rule.stages(operator) for rule in self._rules if chosen or rule.follows_data]
        begins = [begin for begin, _ in stages if begin]
        ends = [end for _, end in stages if end]
        if operator.custom:
            begins, ends = [self._insides.begin, *begins], [*ends, self._insides.end]
        self._plans[chosen][operator] = begins, ends
        return begins, ends

    def _run(self, stages: list[Callable[..., None]], *args: Any) -> None:
        for stage in stages:
            try:
                stage(*args)
            except Exception as error:
                if os.environ.get("OPSCOPE_DEBUG"):
                    raise
                text = f"{stage.__qualname__} failed, so the check may have missed faults"
                say_once(f"{text}: {error!r}", text)
                self._tools.journal.caveat(f"{text}.")

    def _raise(self) -> None:
        if error := self._errors.pop(threading.get_ident(), None):
            raise error
