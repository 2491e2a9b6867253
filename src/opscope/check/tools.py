"""What the rules and the watcher of one recording share."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from fnmatch import translate
from functools import partial
from typing import Any

import torch
from torch.utils.data._utils import fetch

from opscope.capture import patches
from opscope.capture.engine import Block
from opscope.capture.hooks.calls import WRITES, Call, Operand, Operator
from opscope.capture.hooks.delivery import source_for
from opscope.capture.session import Session
from opscope.check.contents import Contents
from opscope.check.journal import Journal
from opscope.check.memory import Region, StorageMap
from opscope.check.tripwires import Tripwires
from opscope.log.notes.checks import Place


class Tools:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.source = source_for(session.engine_name, session.engine)
        self.contents = Contents(session, self.source)
        self.tripwires = Tripwires(self.source.native)
        self.journal = Journal(session, self.tripwires.renew)
        self.writers = OtherWriters(self.contents)
        self._globs = Globs(session.settings.check_ops) if session.settings.check_ops else None
        session.cleanup.callback(self.tripwires.close)

    def chosen(self, call: Call) -> bool:
        """Whether the user asked to check this operator, or one that it runs inside."""
        if self._globs is None or self._globs.match(call.operator):
            return True
        return call.outer is not None and self.chosen(call.outer)

    def chosen_name(self, name: str) -> bool:
        return self._globs is None or self._globs.match_name(name)

    def tensor(self, call: Call, operand: Operand) -> torch.Tensor:
        """The program's own object, unless torch has yet to choose its class."""
        return self.source.tensor(operand, stand_in=call.operator.class_undecided)

    def block(self, operand: Operand) -> Block | None:
        fields = self.session.engine.block_of(self.source.tensor(operand))
        return Block(*fields) if fields else None

    def allocated(self, operand: Operand) -> Place | None:
        block = self.block(operand)
        return Place("allocated", block.site, serial=block.serial) if block else None

    def revisit(self, region: Region) -> Operand | None:
        return region.operand(self.contents, self.source)

    def around_fetch(self, run: Callable[[Any, Any, Callable[[], Any]], Any]) -> None:
        """A DataLoader gets each batch from `run(fetcher, index, fetch)`, in its workers too."""

        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            return lambda fetcher, index: run(fetcher, index, partial(original, fetcher, index))

        for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
            patches.replace(self.session, fetcher, "fetch", wrap)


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


class OtherWriters:
    """Tells an operator's own writes from those of other threads, processes and collectives."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._open: dict[Call, set[int] | None] = {}  # the storages that others wrote meanwhile
        self._communicated: StorageMap[bool] = StorageMap()

    def begin(self, call: Call) -> None:
        self._note_collective(call, call.inputs)
        if call.outer:
            return
        others = list(self._open) if self._open else ()
        self._open[call] = None
        for other in others:
            self._add_writes(other, call)
            self._add_writes(call, other)

    def end(self, call: Call) -> None:
        self._note_collective(call, call.outputs)
        self._open.pop(call, None)

    def _note_collective(self, call: Call, operands: Iterable[Operand]) -> None:
        """It may write long after it has returned."""
        for operand in operands if call.operator.collective else ():
            if operand.storage:
                self._communicated.put(operand.storage, self._contents.storage(operand), True)

    def _add_writes(self, writer: Call, bystander: Call) -> None:
        written = {operand.storage for operand in writer.inputs if operand.role in WRITES}
        if written and bystander in self._open:
            self._open[bystander] = written | (self._open.get(bystander) or set())

    def is_communicated(self, operand: Operand) -> bool:
        return operand.storage in self._communicated.values

    def may_write(self, call: Call, operand: Operand) -> bool:
        custom = call.operator.custom
        while call.outer:
            call = call.outer
        if call.beside_screened:
            return True
        if operand.storage in (self._open.get(call) or ()) or self.is_communicated(operand):
            return True
        if not operand.exposed:
            return False
        # torch's own operators are far less likely to blame than whoever else holds the memory.
        return not custom or (operand.layout.on_cpu and self._contents.storage(operand).is_shared())
