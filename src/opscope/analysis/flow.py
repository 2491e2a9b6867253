"""The user's source as control flow: which statements may run next, and what each reads and binds.

A *variable* is a name, or a dotted path such as `self.state`. Any `.state` counts as a read of the
latter, since two paths can lead to one object. Whatever cannot be resolved counts as a read too.
"""

from __future__ import annotations

import ast
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from opscope.log.notes.uses import AllSources, SourceFile
from opscope.trace.model import Trace
from opscope.trace.notes import notes_of
from opscope.trace.sites import Frame

ANY_NAME, ANY_ATTRIBUTE = "*", ".*"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_READ_ANY_NAME = {"locals", "globals", "eval", "exec", "breakpoint"}
_CONSUMERS = {"all", "any", "dict", "list", "max", "min", "next", "set", "sorted", "sum", "tuple"}


def path(node: ast.AST) -> str | None:
    """The variable that an expression is, if it is one."""
    if isinstance(node, ast.Attribute):
        owner = path(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def key(variable: str) -> str:
    """What a statement's `reads` has for this variable."""
    return variable[variable.rindex(".") :] if "." in variable else variable


class Read(NamedTuple):
    key: str
    node: ast.AST
    deferred: bool  # inside a lambda or a generator, which may run at any later time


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
        return [read for part in self.parts for read in _reads(part)]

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


def targets(node: ast.stmt | None) -> list[ast.expr]:
    """What a statement assigns to or deletes, with tuples taken apart."""
    pending: list[ast.expr] = []
    match node:
        case ast.Assign() | ast.Delete():
            pending = list(node.targets)
        case ast.AugAssign() | ast.For() | ast.AsyncFor() | ast.AnnAssign(value=ast.expr()):
            pending = [node.target]
        case ast.With() | ast.AsyncWith():
            pending = [item.optional_vars for item in node.items if item.optional_vars]
    found = []
    while pending:
        target = pending.pop(0)
        if isinstance(target, ast.Tuple | ast.List):
            pending[:0] = target.elts
        else:
            found.append(target.value if isinstance(target, ast.Starred) else target)
    return found


def parent_of(node: ast.AST) -> ast.AST:
    return vars(node)["parent"]


def _reads(
    node: ast.AST, hidden: frozenset[str] = frozenset(), deferred: bool = False
) -> Iterator[Read]:
    """`hidden` are the variables of the lambdas and comprehensions around the node."""
    children = list(ast.iter_child_nodes(node))
    updated = isinstance(parent_of(node), ast.AugAssign)
    match node:
        case ast.Name(name, context) if isinstance(context, ast.Load) or updated:
            if name not in hidden:
                yield Read(ANY_NAME if name in _READ_ANY_NAME else name, node, deferred)
        case ast.Attribute(_, name, context) if isinstance(context, ast.Load) or updated:
            yield Read(ANY_ATTRIBUTE if name == "__dict__" else f".{name}", node, deferred)
        case ast.Call(ast.Name("vars"), arguments):
            yield Read(ANY_ATTRIBUTE if arguments else ANY_NAME, node, deferred)
        case ast.Call(ast.Name("getattr" | "hasattr"), [_, name, *_]):
            known = isinstance(name, ast.Constant) and name.value
            yield Read(f".{known!s}" if known else ANY_ATTRIBUTE, node, deferred)
        case ast.Lambda(arguments, body):
            yield from _reads(arguments, hidden, deferred)
            hidden |= {each.arg for each in ast.walk(arguments) if isinstance(each, ast.arg)}
            children, deferred = [body], True
        case _ if isinstance(node, _COMPREHENSIONS):
            first = node.generators[0]  # its iterable is evaluated outside, and at once
            yield from _reads(first.iter, hidden, deferred)
            bound = (name for each in node.generators for name in ast.walk(each.target))
            hidden |= {n.id for n in bound if isinstance(n, ast.Name) and _is_stored(n)}
            children = [child for child in children if child is not first] + first.ifs
            deferred |= isinstance(node, ast.GeneratorExp) and not _is_consumed(node)
    for child in children:
        if not isinstance(child, ast.expr_context | ast.operator | ast.cmpop | ast.boolop):
            yield from _reads(child, hidden, deferred)


def _is_stored(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Store)


def _is_consumed(generator: ast.AST) -> bool:
    match parent_of(generator):
        case ast.Call(ast.Name(function)):
            return function in _CONSUMERS
        case ast.Starred() | ast.Call(ast.Attribute(attr="join" | "extend")):
            return True
    return False


class Source:
    """The files that a recording carries. Each is parsed when it is first needed."""

    def __init__(self, trace: Trace) -> None:
        self.files = {note.data.file: note.data for note in notes_of(trace, SourceFile)}
        in_notebook = any(each.cell for each in self.files.values())
        self.complete = bool(notes_of(trace, AllSources)) and not in_notebook
        self._trace = trace
        self._modules: dict[str, Scope | None] = {}

    def module(self, file: str) -> Scope | None:
        if file not in self._modules:
            self._modules[file] = _parse(self.files[file]) if file in self.files else None
        return self._modules[file]

    def scopes(self) -> Iterator[Scope]:
        for module in filter(None, map(self.module, self.files)):
            yield from module.walk()

    def statement(self, frame: Frame | None) -> Statement | None:
        """The one that a frame was running. Of several on one line, the last."""
        module = self.module(frame.file) if frame else None
        if not frame or not module:
            return None
        scopes = (scope for scope in module.walk() if scope.name == frame.function)
        return next((found[-1] for scope in scopes if (found := scope.at(frame.line))), None)

    @cached_property
    def _recorded(self) -> set[tuple[str, int]]:
        return {(frame.file, frame.line) for site in self._trace.sites for frame in site.stack}

    def has_events(self, file: str, lines: Iterable[int]) -> bool:
        return any((file, line) in self._recorded for line in lines)

    def ran(self, statement: Statement) -> bool:
        """Whether anything was recorded in the innermost branch, loop or function around it."""
        file = statement.scope.file
        block = statement.branches[-1] if statement.branches else statement.scope.statements
        if not statement.branches and not statement.scope.parent:
            return True
        if statement.branches and block[0].inline:  # the events may be those of its condition
            return False
        return any(self.has_events(file, each.span) for each in block)

    @cached_property
    def imported(self) -> set[str]:
        """The files that ran because they were imported."""
        pairs = (pair for site in self._trace.sites for pair in pairwise(site.stack))
        return {inner.file for inner, outer in pairs if "importlib" in outer.file}


def _parse(source: SourceFile) -> Scope | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source.text)
        for node in ast.walk(tree):
            for child in ast.iter_child_nodes(node):
                vars(child)["parent"] = node
        module = Scope(source.file, tree, None)
        module.free  # noqa: B018 (so that a tree that is too deep fails here)
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # as for a newer Python's syntax
        return None
    return module
