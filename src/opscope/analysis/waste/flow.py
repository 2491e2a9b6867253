"""The user's source as control flow: which statements may run next, and what each reads."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from opscope.analysis.waste.syntax import (
    ANY_ATTRIBUTE,
    ANY_NAME,
    Read,
    key,
    path,
    reads_in,
    targets,
)

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(eq=False)
class Statement:
    """A simple statement, the header of a compound one, or a point between two statements."""

    scope: Scope
    node: ast.stmt | None = None
    parts: list[ast.AST] = field(default_factory=list)  # what it evaluates itself
    binds: set[str] = field(default_factory=set)
    successors: list[Statement] = field(default_factory=list)
    handlers: list[Statement] = field(default_factory=list)  # where an exception leads
    lines: range = range(0)  # its own
    span: range = range(0)  # with its body
    parent: Statement | None = None
    siblings: list[Statement] = field(default_factory=list)
    branches: tuple[list[Statement], ...] = ()  # the blocks around it that may be skipped

    @cached_property
    def end(self) -> Statement:
        """The point just after it and its body."""
        return Statement(self.scope)

    @cached_property
    def bound(self) -> Statement:
        """The point at which a loop has its next item. Any other statement binds by itself."""
        return Statement(self.scope) if isinstance(self.node, ast.For | ast.AsyncFor) else self

    @cached_property
    def mentions(self) -> list[Read]:
        return [read for part in self.parts for read in reads_in(part)]

    @cached_property
    def reads(self) -> set[str]:
        """With those of the functions that it calls."""
        return self.scope.with_callees(read.key for read in self.mentions)

    def may_read(self, variable: str) -> bool:
        anything = ANY_ATTRIBUTE if "." in variable else ANY_NAME
        return key(variable) in self.reads or anything in self.reads

    @property
    def inline(self) -> bool:
        """Whether it shares a line with its parent, as in `if done: break`."""
        return bool(self.parent and self.lines.start in self.parent.lines)


def reachable(
    starts: Iterable[Statement], stops: Callable[[Statement], bool], exceptions: bool = True
) -> list[Statement]:
    """Those that can be reached without going past one that `stops`, which is itself included."""
    seen = dict.fromkeys(starts)
    pending = list(seen)
    while pending:
        statement = pending.pop()
        following = [] if stops(statement) else statement.successors
        for other in (*following, *(statement.handlers if exceptions else ())):
            if other not in seen:
                seen[other] = None
                pending.append(other)
    return list(seen)


def while_bound(start: Statement, variable: str) -> list[Statement]:
    """Those that may begin with the value that the variable has just after `start`."""
    return reachable(start.successors, lambda statement: variable in statement.binds)


def readers(start: Statement, variable: str) -> list[Statement]:
    return [each for each in while_bound(start, variable) if each.may_read(variable)]


class _Exits(NamedTuple):
    loop: Statement | None = None
    handlers: tuple[Statement, ...] = ()


class Scope:
    """A module, a function or a class's body."""

    def __init__(self, file: str, node: ast.AST, parent: Scope | None) -> None:
        self.file, self.node, self.parent = file, node, parent
        self.name: str = getattr(node, "name", "<module>")
        self.statements: list[Statement] = []
        self.children: list[Scope] = []
        arguments = ast.walk(node.args) if isinstance(node, _FUNCTIONS) else ()
        self.parameters = {each.arg for each in arguments if isinstance(each, ast.arg)}
        self.entry = Statement(self, binds=self.parameters)
        body = self._block(vars(node)["body"], None, Statement(self), _Exits(), optional=False)
        self.entry.successors = [body]

    def _block(
        self,
        nodes: list[ast.stmt],
        parent: Statement | None,
        following: Statement,
        exits: _Exits,
        optional: bool = True,
    ) -> Statement:
        """Link the statements of a block, and give the first to run."""
        block: list[Statement] = []
        branches = (*(parent.branches if parent else ()), *([block] if optional else []))
        for node in nodes:
            block.append(Statement(self, node, parent=parent, siblings=block, branches=branches))
        for statement, after in zip(block, [*block[1:], following], strict=False):
            self.statements.append(statement)
            statement.end.successors = [after]
            statement.handlers = list(exits.handlers)
            _describe(statement)
            statement.successors = self._successors(statement, exits)
        return block[0] if block else following

    def _successors(self, statement: Statement, exits: _Exits) -> list[Statement]:
        node, end = statement.node, statement.end

        def block(nodes: list[ast.stmt], following: Statement = end) -> Statement:
            return self._block(nodes, statement, following, exits)

        match node:
            case ast.If():
                return [block(node.body), block(node.orelse)]
            case ast.While() | ast.For() | ast.AsyncFor():
                body = self._block(node.body, statement, statement, exits._replace(loop=statement))
                if isinstance(node, ast.While):
                    endless = isinstance(node.test, ast.Constant) and node.test.value is True
                    return [body] if endless else [body, block(node.orelse)]
                statement.bound.successors = [body]
                return [statement.bound, block(node.orelse)]
            case ast.With() | ast.AsyncWith():
                if {"suppress", ".suppress", ".raises"} & {r.key for r in statement.mentions}:
                    exits = exits._replace(handlers=(end, *exits.handlers))
                return [self._block(node.body, statement, end, exits, optional=False)]
            case ast.Match():
                return [*(block(case.body) for case in node.cases), end]
            case ast.Break() | ast.Continue() if exits.loop:
                return [exits.loop.end if isinstance(node, ast.Break) else exits.loop]
            case ast.Return() | ast.Raise():
                return []
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self.children.append(Scope(self.file, node, self))
        return [self._try(statement, exits)] if hasattr(node, "finalbody") else [end]

    def _try(self, statement: Statement, exits: _Exits) -> Statement:
        node = vars(statement.node)
        final = statement.end
        if node["finalbody"]:  # after it, an exception or a jump goes on its way
            onward = Statement(self, successors=[final], handlers=list(exits.handlers))
            inside = ast.walk(statement.node) if statement.node else ()
            if exits.loop and any(isinstance(n, ast.Break | ast.Continue) for n in inside):
                onward.successors += [exits.loop, exits.loop.end]
            final = self._block(node["finalbody"], statement, onward, exits, optional=False)
            exits = exits._replace(handlers=(final, *exits.handlers))
        handlers = [self._block(each.body, statement, final, exits) for each in node["handlers"]]
        otherwise = self._block(node["orelse"], statement, final, exits, optional=False)
        exits = exits._replace(handlers=(*handlers, *exits.handlers))
        return self._block(node["body"], statement, otherwise, exits, optional=False)

    def walk(self) -> Iterator[Scope]:
        yield self
        for child in self.children:
            yield from child.walk()

    @cached_property
    def _declared(self) -> set[str]:
        nodes = (each.node for each in self.statements)
        return {name for n in nodes if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names}

    @cached_property
    def locals(self) -> set[str]:
        bound = {name for each in self.statements for name in each.bound.binds if "." not in name}
        return (bound | self.parameters) - (self._declared if self.parent else set())

    @cached_property
    def imports(self) -> set[str]:
        own = (s.binds for s in self.statements if isinstance(s.node, ast.Import | ast.ImportFrom))
        outer = self.parent.imports - self.locals if self.parent else set()
        return outer.union(*own)

    @cached_property
    def free(self) -> set[str]:
        """What it, or any scope inside it, reads or rebinds of the scopes around it."""
        keys = {read.key for each in self.statements for read in each.mentions}
        keys = keys.union(self._declared, *(child.free for child in self.children))
        return keys if isinstance(self.node, ast.ClassDef) else keys - self.locals

    @cached_property
    def _callees(self) -> dict[str, list[Scope]]:
        """The functions defined here that run only while a statement that calls them does."""
        nodes = list(ast.walk(self.node))
        called = {node.func for node in nodes if isinstance(node, ast.Call)}
        handed_on = {n.id for n in nodes if isinstance(n, ast.Name) and n not in called}
        found: dict[str, list[Scope]] = {}
        for child in self.children:
            if child.name not in handed_on and _runs_when_called(child.node):
                found.setdefault(child.name, []).append(child)
        return found

    def with_callees(self, keys: Iterable[str]) -> set[str]:
        found, pending = set(), list(keys)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += [each for callee in self._callees.get(name, ()) for each in callee.free]
        return found

    @cached_property
    def captured(self) -> set[str]:
        """What may be read at any time: by a method, a callback, a lambda or a generator."""
        keys = {read.key for each in self.statements for read in each.mentions if read.deferred}
        for child in self.children:
            only_called = child in self._callees.get(child.name, ())
            keys |= child.captured & child.free if only_called else child.free
        return self.with_callees(keys)

    def is_captured(self, variable: str) -> bool:
        return variable in self.captured or ANY_NAME in self.captured

    def at(self, line: int) -> list[Statement]:
        return [statement for statement in self.statements if line in statement.lines]


def _runs_when_called(node: ast.AST) -> bool:
    if not isinstance(node, ast.FunctionDef):
        return False
    # Any other decorator may keep the function, to call it back.
    plain = all(ast.unparse(each).startswith("torch.") for each in node.decorator_list)
    return plain and not any(isinstance(n, ast.Yield | ast.YieldFrom) for n in ast.walk(node))


def _describe(statement: Statement) -> None:
    node = statement.node
    assert node
    children = list(ast.iter_child_nodes(node))
    parts = [
        n for n in children if not isinstance(n, ast.stmt | ast.excepthandler | ast.match_case)
    ]
    last = node.end_lineno or node.lineno
    statement.span = statement.lines = range(node.lineno, last + 1)
    if len(parts) < len(children):
        ends = (getattr(n, "end_lineno", 0) or 0 for part in parts for n in ast.walk(part))
        statement.lines = range(node.lineno, max([node.lineno, *ends]) + 1)
    for case in getattr(node, "cases", ()):
        parts += [case.pattern, *filter(None, [case.guard])]
    statement.parts = parts

    match node:
        case ast.Import(names) | ast.ImportFrom(_, names):
            statement.binds = {each.asname or each.name.partition(".")[0] for each in names}
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            statement.binds = {node.name}
        case _:
            statement.bound.binds = {name for t in targets(node) if (name := path(t))}
