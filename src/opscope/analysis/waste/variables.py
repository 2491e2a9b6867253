"""Which of the user's variables refer to some blocks: from the source, and the recorded uses."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from opscope.analysis.waste.flow import Scope, Statement, readers
from opscope.analysis.waste.sites import Lines
from opscope.analysis.waste.source import Source
from opscope.analysis.waste.syntax import ANY_ATTRIBUTE, key, parent_of, path, targets

# Of torch's and Python's own names, those that decide what an expression does with a tensor.
_METADATA = {
    *("shape", "size", "dim", "ndim", "numel", "nelement", "nbytes", "element_size", "stride"),
    *("dtype", "device", "is_cuda", "requires_grad", "is_contiguous", "len", "isinstance", "type"),
}
_VALUE_ONLY = {"item", "tolist", "argmax", "argmin", "backward", "float", "int", "bool"}
_ADDS = {"append", "appendleft", "extend", "insert", "setdefault"}
_COLLECTS = (ast.Tuple, ast.List, ast.Set, ast.Dict, ast.Starred, ast.IfExp, ast.BoolOp)


class Unproven(Exception):
    """The source does not show that a change is safe, or that it would free anything."""


@dataclass
class Usage:
    """The lines, at any depth of calls, on which the blocks were seen."""

    touched: Lines  # by any operator, or by a save
    read: Lines  # their data, by an operator that leaves them in no lasting graph


class Variable(NamedTuple):
    name: str
    bound_at: Statement
    container: bool = False  # the value is one of its items

    @property
    def readers(self) -> list[Statement]:
        return readers(self.bound_at.bound, self.name)

    @property
    def is_local(self) -> bool:
        scope = self.bound_at.scope
        if isinstance(scope.node, ast.ClassDef):
            return False
        return self.name in scope.locals and not scope.is_captured(self.name)


def lines_of(*statements: Statement) -> Lines:
    return {(each.scope.file, line) for each in statements for line in each.lines}


def stores(statement: Statement) -> list[Variable]:
    """Where a statement leaves the value that it computes."""
    places = [] if isinstance(statement.node, ast.Delete) else targets(statement.node)
    found = [Variable(name, statement) for place in places if (name := path(place))]
    containers = [place for place in places if not path(place)]
    match statement.node:
        case ast.Expr(ast.Call(ast.Attribute(receiver))):
            containers.append(receiver)
    for container in containers:
        while isinstance(container, ast.Subscript):
            container = container.value
        name = path(container)
        if name and name.partition(".")[0] not in statement.scope.imports:
            found.append(Variable(name, statement, container=True))
    return found


def data_mentions(statement: Statement, name: str) -> list[ast.AST]:
    """Where it takes more from the variable than a shape or a type."""
    mentions = (read.node for read in statement.mentions if read.key == key(name))
    return [node for node in mentions if not _is_metadata(node)]


def may_read_data(statement: Statement, name: str) -> bool:
    direct = any(read.key == key(name) for read in statement.mentions)
    return bool(data_mentions(statement, name)) if direct else statement.may_read(name)


def mentioning(source: Source, variable: Variable) -> Iterator[Statement]:
    """Every statement, of any scope, that names the variable."""
    own, name = variable.bound_at.scope, key(variable.name)
    scopes: Iterator[Scope] = source.scopes()
    keys = {name, ANY_ATTRIBUTE}
    if name == variable.name:
        scopes, keys = (each for each in own.walk() if each is own or name in each.free), {name}
    for scope in scopes:
        yield from (s for s in scope.statements if any(read.key in keys for read in s.mentions))


def altered(statements: list[Statement]) -> set[str]:
    """The keys of what these, or the functions that they call, may rebind or change in place."""
    scope = module = statements[0].scope
    while module.parent:
        module = module.parent
    functions = {each.name: each for each in module.walk()}
    called = {name for each in statements for name in each.reads} & functions.keys()
    inner = [s for name in called for each in functions[name].walk() for s in each.statements]
    found = set()
    for statement in (*statements, *inner):
        constant = statement.scope.imports | functions.keys() | set(dir(builtins))
        names = {each.name for each in stores(statement)}
        for read in statement.mentions:
            name = path(read.node)
            if name and _is_acted_on(read.node) and name.partition(".")[0] not in constant:
                names.add(name)
        if statement.scope is not scope:
            names -= statement.scope.locals
        found |= set(map(key, names))
    return found


def _is_acted_on(node: ast.AST) -> bool:
    """Whether it is iterated over or called, or has a method called."""
    match parent := parent_of(node):
        case ast.Call(ast.Name("next")) | ast.For() | ast.comprehension():
            return True
        case ast.Call(function):
            return function is node and isinstance(node, ast.Name)
        case ast.Attribute():
            return getattr(parent_of(parent), "func", None) is parent
    return False


def _called_name(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", "")


def _is_metadata(node: ast.AST) -> bool:
    match parent := parent_of(node):
        case ast.Attribute(attr=name):
            return name in _METADATA or name.startswith("new_")
        case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
            return True
    return _called_name(parent) in _METADATA or _called_name(parent).endswith("_like")


def is_stored_whole(node: ast.AST) -> bool:
    """As in `y = x`, `y = {"x": x}` or `ys.append(x.detach())`."""
    parent = parent_of(node)
    if isinstance(parent, ast.Attribute) and parent.attr == "detach":
        return is_stored_whole(parent_of(parent))
    if isinstance(parent, _COLLECTS):
        return is_stored_whole(parent)
    return isinstance(parent, ast.Assign | ast.AnnAssign) or _called_name(parent) in _ADDS


def _is_part(node: ast.AST) -> bool:
    """As in `x["key"]`, `x.get("key")` or `x.field`."""
    parent = parent_of(node)
    if isinstance(parent, ast.Attribute):
        return _called_name(parent_of(parent)) != parent.attr or parent.attr in ("get", "pop")
    return isinstance(parent, ast.Subscript)


class Aliases:
    """Follows a value from the variables that a statement gives it to all others that get it."""

    def __init__(self, source: Source, usage: Usage) -> None:
        self._source, self._usage = source, usage
        self._seen: set[Variable] = set()

    def of(self, variables: list[Variable], certain: bool = True) -> list[Variable]:
        """The variables and their aliases.

        Unless there is just one and it is `certain`, those that held other tensors are left out.
        """
        found = []
        for variable in variables:
            if variable in self._seen:
                continue
            self._seen.add(variable)
            sure = certain and len(variables) == 1
            if not sure and self._was_used_without_them(variable):
                continue
            group = [variable]
            for reader in variable.readers:
                group += self._passed_on(reader, variable.name)
            if sure or self._may_hold_them(group, outside_too=certain):
                found += group
        return found

    def _touched(self, statement: Statement) -> bool:
        return not self._usage.touched.isdisjoint(lines_of(statement))

    def _ran_operators_on_others(self, statement: Statement) -> bool:
        ran = self._source.has_events(statement.scope.file, statement.lines)
        return ran and not statement.inline and not self._touched(statement)

    def _passed_on(self, reader: Statement, name: str) -> list[Variable]:
        mentions = data_mentions(reader, name)
        known = {each.name for each in self._seen}
        others = [each for each in stores(reader) if not (each.container and each.name in known)]
        if any(map(is_stored_whole, mentions)):
            return self.of(others)
        if not mentions or not self._usage.read.isdisjoint(lines_of(reader)):
            return []
        takes_a_value = any(_called_name(part) in _VALUE_ONLY for part in reader.parts)
        if takes_a_value and self._touched(reader):
            return []
        certain = self._touched(reader) or not all(map(_is_part, mentions))
        certain &= not self._ran_operators_on_others(reader)
        match reader.node:
            case ast.Expr(ast.Call(ast.Name(function))) if certain and function != "print":
                if self._source.ran(reader):
                    raise Unproven  # the function read nothing, so it must have kept it
        return self.of(others, certain)

    def _uses(self, variable: Variable) -> Iterator[Statement]:
        for reader in variable.readers:
            if not all(map(is_stored_whole, data_mentions(reader, variable.name))):
                yield reader

    def _was_used_without_them(self, variable: Variable) -> bool:
        return any(map(self._ran_operators_on_others, self._uses(variable)))

    def _may_hold_them(self, group: list[Variable], outside_too: bool) -> bool:
        uses = [reader for variable in group for reader in self._uses(variable)]
        if any(map(self._touched, uses)):
            return True
        return not any(map(self._source.ran, uses)) and (outside_too or group[0].is_local)
