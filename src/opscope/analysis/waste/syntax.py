"""What an expression of the user's source reads, and what a statement assigns to.

A *variable* is a name, or a dotted path such as `self.state`. Any `.state` counts as a read of the
latter, since two paths can lead to one object. Whatever cannot be resolved counts as a read too.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

ANY_NAME, ANY_ATTRIBUTE = "*", ".*"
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


def parent_of(node: ast.AST) -> ast.AST:
    return vars(node)["parent"]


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


class Read(NamedTuple):
    key: str
    node: ast.AST
    deferred: bool  # inside a lambda or a generator, which may run at any later time


def reads_in(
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
            yield from reads_in(arguments, hidden, deferred)
            hidden |= {each.arg for each in ast.walk(arguments) if isinstance(each, ast.arg)}
            children, deferred = [body], True
        case _ if isinstance(node, _COMPREHENSIONS):
            first = node.generators[0]  # its iterable is evaluated outside, and at once
            yield from reads_in(first.iter, hidden, deferred)
            bound = (name for each in node.generators for name in ast.walk(each.target))
            hidden |= {n.id for n in bound if isinstance(n, ast.Name) and _is_stored(n)}
            children = [child for child in children if child is not first] + first.ifs
            deferred |= isinstance(node, ast.GeneratorExp) and not _is_consumed(node)
    for child in children:
        if not isinstance(child, ast.expr_context | ast.operator | ast.cmpop | ast.boolop):
            yield from reads_in(child, hidden, deferred)


def _is_stored(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Store)


def _is_consumed(generator: ast.AST) -> bool:
    match parent_of(generator):
        case ast.Call(ast.Name(function)):
            return function in _CONSUMERS
        case ast.Starred() | ast.Call(ast.Attribute(attr="join" | "extend")):
            return True
    return False
