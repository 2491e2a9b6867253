"""What the rules and the watcher of one recording share."""

from __future__ import annotations

import re
from collections.abc import Iterable
from fnmatch import translate

from opscope.capture.engine import Block
from opscope.capture.hooks.calls import Operand, Operator
from opscope.capture.hooks.delivery import source_for
from opscope.capture.session import Session
from opscope.check.contents import Contents
from opscope.check.journal import Journal, Place
from opscope.check.memory import Region
from opscope.check.tripwires import Tripwires


class Tools:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.source = source_for(session.engine_name, session.engine)
        self.contents = Contents(session, self.source)
        self.tripwires = Tripwires(self.source.native)
        self.journal = Journal(session, self.tripwires.renew)
        session.cleanup.callback(self.tripwires.close)

    def block(self, operand: Operand) -> Block | None:
        fields = self.session.engine.block_of(self.source.tensor(operand))
        return Block(*fields) if fields else None

    def allocated(self, operand: Operand) -> Place | None:
        block = self.block(operand)
        return {"role": "allocated", "site": block.site, "serial": block.serial} if block else None

    def revisit(self, region: Region) -> Operand | None:
        return region.operand(self.contents, self.source)


_tools: dict[Session, Tools] = {}


def tools_of(session: Session) -> Tools:
    if session not in _tools:
        _tools[session] = Tools(session)
        session.cleanup.callback(_tools.pop, session)
    return _tools[session]


class Globs:
    """Each matches an operator's name with or without its namespace and its overload."""

    def __init__(self, globs: Iterable[str]) -> None:
        self._pattern = re.compile("|".join(translate(glob) for glob in globs))
        self._known: dict[Operator, bool] = {}

    def match(self, operator: Operator) -> bool:
        if operator not in self._known:
            names = operator.name, operator.base_name
            spellings = (*names, *(name.partition("::")[2] for name in names))
            self._known[operator] = any(map(self.match_name, spellings))
        return self._known[operator]

    def match_name(self, name: str) -> bool:
        return self._pattern.match(name) is not None
