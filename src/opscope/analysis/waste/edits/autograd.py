"""Edits that clear gradients sooner, or build no graph."""

from __future__ import annotations

import ast
import re

from opscope.analysis.waste.edits.ownership import callers_of
from opscope.analysis.waste.edits.plans import (
    Plan,
    edit_of,
    locate,
)
from opscope.analysis.waste.flow import Statement, reachable
from opscope.analysis.waste.sites import Stack
from opscope.analysis.waste.source import Source
from opscope.analysis.waste.syntax import path
from opscope.analysis.waste.variables import (
    Unproven,
    stores,
)
from opscope.trace.sites import Frame

_BACKWARD = {".backward", ".manual_backward", ".autograd", "grad"}
_READS_GRADIENTS = re.compile(r"\.?(grad|clip_grad\w*|unscale_)")


def clear_gradients(source: Source, last_use: Frame | None, freed: Frame | None) -> Plan:
    """The old `zero_grad()` stays, as the first step may need it."""
    last, clearing = locate(source, last_use), source.statement(freed)
    between = reachable(
        last.successors, lambda each: each is clearing or bool(each.reads & _BACKWARD)
    )
    others = (s for scope in source.scopes() if scope is not last.scope for s in scope.statements)
    for statement in (*between, *others):
        keys = {read.key for read in statement.mentions}
        needs = any(map(_READS_GRADIENTS.fullmatch, keys))
        needs |= statement.scope is last.scope and bool(keys & {*_BACKWARD, ".step"})
        if needs and not source.ran(statement):
            raise Unproven
    for call in filter(None, (clearing, last)):
        if call.scope is last.scope and (optimizer := _optimizer(call.node)):
            after = last if optimizer == _optimizer(last.node) else _whole_update(last)
            return Plan([edit_of("add", after, code=f"{optimizer}.zero_grad()")], after)
    return Plan()


def _whole_update(last: Statement) -> Statement:
    """The outermost loop over the parameters around it, whose next turn needs its gradient too."""
    whole, loop = last, last.parent
    while loop:
        inside = [each for each in loop.scope.statements if each.lines.start in loop.span]
        if any(each.reads & {*_BACKWARD, ".zero_grad"} for each in inside):
            break  # this is the training loop
        if isinstance(loop.node, ast.For | ast.While):
            whole = loop
        loop = loop.parent
    return whole


def _optimizer(node: ast.stmt | None) -> str | None:
    match node:
        case ast.Expr(ast.Call(ast.Attribute(owner, "zero_grad"))):
            return path(owner)
        case ast.Expr(ast.Call(ast.Attribute(owner, "step"), [])):
            return path(owner)
    return None


def without_graph(source: Source, calls: Stack) -> Plan:
    """`calls` lead to the line that builds the graph. No backward pass may be waiting for it."""
    statement = locate(source, calls[-1])
    backward = [s for scope in source.scopes() for s in scope.statements if s.reads & _BACKWARD]
    dormant = not all(map(source.ran, backward))
    for call in filter(None, map(source.statement, calls)):
        derived = stores(call)
        for variable in derived:
            for reader in variable.readers:
                if reader in backward or (backward and not source.ran(reader)):
                    raise Unproven
                derived += [each for each in stores(reader) if each not in derived]
        if dormant and not all(each.is_local for each in derived):
            raise Unproven
    if backward and statement.scope.parent:  # training that did not run may call it too
        callers = [caller for caller, _, _ in callers_of(source, statement.scope)]
        if (dormant and not callers) or not all(map(source.ran, callers)):
            raise Unproven
    if statement.span != statement.lines or "torch" not in statement.scope.imports:
        return Plan()
    return Plan([edit_of("wrap", statement, code="with torch.no_grad():")])
