"""The edits that make up a fix, and the statements that they apply to."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field

from opscope.analysis.results import Edit
from opscope.analysis.waste.flow import Statement
from opscope.analysis.waste.sites import Lines
from opscope.analysis.waste.source import Source
from opscope.analysis.waste.variables import (
    Unproven,
)
from opscope.trace.sites import Frame

JUMPS = (ast.Return, ast.Raise, ast.Break, ast.Continue)


@dataclass
class Plan:
    edits: list[Edit] = field(default_factory=list)
    after: Statement | None = None  # the one after which the memory is let go
    holding: Lines = field(default_factory=set)  # the lines that can run before then
    reading: Lines = field(default_factory=set)  # those that can use it through its variables
    target: Statement | None = None  # the one before which code is to go
    to_trim: str = ""  # a container of which only fixed entries are read


def locate(source: Source, frame: Frame | None) -> Statement:
    if statement := source.statement(frame):
        return statement
    raise Unproven


def edit_of(action: str, first: Statement, last: Statement | None = None, code: str = "") -> Edit:
    """An edit takes whole lines, so no other statement may share them."""
    last = last or first
    before = first.siblings[: first.siblings.index(first)] if action != "add" else []
    shared = any(first.span[0] in each.span for each in before) or not ends_line(last)
    if first.inline or shared:
        raise Unproven
    return Edit(action, first.scope.file, first.span[0], last.span[-1], code)


def later_siblings(statement: Statement) -> list[Statement]:
    return statement.siblings[statement.siblings.index(statement) + 1 :]


def ends_line(statement: Statement) -> bool:
    return not any(statement.span[-1] in each.span for each in later_siblings(statement)[:1])
