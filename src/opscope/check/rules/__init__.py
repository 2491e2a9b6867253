"""The checker's rules, one a module, each named after the kind of finding that it makes."""

from __future__ import annotations

from collections.abc import Callable

from opscope.capture.hooks.calls import Call, Operator
from opscope.check.threads import Threads
from opscope.check.tools import Globs, Tools

Stage = Callable[[Call], None]
Stages = tuple[Stage | None, Stage | None]

EXPORT = "resolve_neg"  # the last operator of `tolist()`, `numpy()` and printing


class Context:
    def __init__(self, tools: Tools) -> None:
        self.tools = tools
        self.threads = Threads(tools.contents)
        globs = tools.session.settings.check_ops
        self._globs = Globs(globs) if globs else None

    def chosen(self, call: Call) -> bool:
        """Whether the user asked to check this operator, or one that it runs inside."""
        if self._globs is None or self._globs.match(call.operator):
            return True
        return call.outer is not None and self.chosen(call.outer)

    def chosen_name(self, name: str) -> bool:
        return self._globs is None or self._globs.match_name(name)


class Rule:
    follows_data = False  # it must see every operator, even those that it will not blame
    node_begins: Callable[[], None] | None = None  # before each node of a backward pass

    def __init__(self, context: Context) -> None:
        self.context, self.tools = context, context.tools
        self.contents, self.journal = self.tools.contents, self.tools.journal

    def stages(self, operator: Operator) -> Stages:
        """What to run before this operator, and after it. It is asked once an operator."""
        raise NotImplementedError

    def activate(self, on: bool) -> None:
        """Checking starts or stops, as it does between chosen steps."""

    def finish(self) -> None:
        """The recording is about to end."""


def cause_of(kind: str, call: Call, *more: object) -> tuple[object, ...]:
    """A custom operator's fault is one cause wherever it is called. Other faults are a line's."""
    return kind, call.operator.name, 0 if call.operator.custom else call.site, *more


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())
