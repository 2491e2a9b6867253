"""Which variables hold some memory, and whether any other code can reach them."""

from __future__ import annotations

import ast
import re

from opscope.analysis.waste.edits.plans import (
    locate,
)
from opscope.analysis.waste.flow import Scope, Statement, readers
from opscope.analysis.waste.sites import Stack
from opscope.analysis.waste.source import Source
from opscope.analysis.waste.syntax import key, parent_of
from opscope.analysis.waste.variables import (
    Aliases,
    Unproven,
    Usage,
    Variable,
    mentioning,
    stores,
)
from opscope.trace.sites import Frame

_LOOPS = (ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.SetComp, ast.DictComp)


def holding_variables(source: Source, usage: Usage, made: Frame | None) -> list[Variable]:
    statement = locate(source, made)
    on_line = [s for s in statement.siblings if statement.lines.start in s.lines]
    return Aliases(source, usage).of([variable for each in on_line for variable in stores(each)])


def _is_fresh(container: Variable) -> bool:
    """Whether the function made the container, and so holds the only reference."""
    scope = container.bound_at.scope
    values = [getattr(s.node, "value", None) for s in scope.statements if container.name in s.binds]
    borrowed = any(isinstance(value, ast.Name | ast.Attribute | ast.Subscript) for value in values)
    return container.name not in scope.parameters and not borrowed


def check_private(source: Source, variable: Variable) -> None:
    """No code but its own scope's, in this one call, may read the variable."""
    scope, name = variable.bound_at.scope, variable.name
    if "." in name:
        elsewhere = [s for s in mentioning(source, variable) if s.scope is not scope]
        constructor = scope.name == "__init__"
        private = _is_own_attribute(source, variable) and key(name) not in scope.captured
        private &= all(each.scope.name == "__init__" and not constructor for each in elsewhere)
        if readers(scope.entry, name) and not constructor:  # a second call would need it
            private &= _runs_once(source, scope)
    else:
        private = variable.is_local and (not variable.container or _is_fresh(variable))
        if not scope.parent and scope.file in source.imported:
            others = (each.text for file, each in source.files.items() if file != scope.file)
            importing = re.compile(rf"\b{re.escape(name)}\b|import\s*\*")
            private &= source.complete and not any(map(importing.search, others))
            private &= not any(name in child.free for child in scope.children)
    if not private:
        raise Unproven


def _is_own_attribute(source: Source, variable: Variable) -> bool:
    """Whether it is `self.name` in a class whose bases have no use for the user's attributes."""
    outer = variable.bound_at.scope.parent
    if not source.complete or not outer or not isinstance(outer.node, ast.ClassDef):
        return False
    method = variable.bound_at.scope.node
    instance = [each.arg for each in vars(method)["args"].args[:1]]
    plain = all(ast.unparse(b).endswith(("Module", "Dataset", "object")) for b in outer.node.bases)
    return plain and variable.name.split(".")[:-1] == instance


def callers_of(source: Source, scope: Scope) -> list[tuple[Statement, ast.AST, bool]]:
    names = (scope.name, f".{scope.name}")
    statements = (statement for each in source.scopes() for statement in each.statements)
    return [(s, r.node, r.deferred) for s in statements for r in s.mentions if r.key in names]


def _runs_once(source: Source, scope: Scope) -> bool:
    if not scope.parent:
        return True
    callers = callers_of(source, scope)
    if len(callers) != 1 or callers[0][0].scope is scope:
        return False
    statement, node, deferred = callers[0]
    if deferred or getattr(parent_of(node), "func", None) is not node:
        return False
    while node is not statement.scope.node:
        if isinstance(node := parent_of(node), _LOOPS):
            return False
    return _runs_once(source, statement.scope)


def check_not_cached(source: Source, usage: Usage, calls: Stack) -> None:
    """None of the calls that made the memory may have kept it for itself."""
    for frame in calls:
        if source.statement(frame) and frame.function != "__init__":
            variables = holding_variables(source, usage, frame)
            if any(each.name not in each.bound_at.scope.locals for each in variables):
                raise Unproven
