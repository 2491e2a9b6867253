"""Find the loops in the user's source, from which steps are inferred if the program has none.

Events alone cannot tell an outer loop's last line from a line that logs now and then.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from opscope.capture.syntax_tree import parse

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)

Loop = tuple[int, int, int]  # its first and last lines, and its iterations or 0 if unknown


@lru_cache(maxsize=256)
def loops_in(source: str) -> list[Loop]:
    """A loop comes before those inside it."""
    tree = parse(source)
    nodes = list(ast.walk(tree))
    constants = _constants(tree, nodes)
    return [loop for node in nodes for loop in _loops_of(node, constants)]


def _constants(tree: ast.Module, nodes: list[ast.AST]) -> dict[str, ast.expr]:
    """The values of global names that the file binds only once."""
    bindings = Counter(node.arg for node in nodes if isinstance(node, ast.arg))
    bindings.update(n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Store)
    constants = {}
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) if bindings[name] == 1:
                constants[name] = value
    return constants


def _loops_of(node: ast.AST, constants: dict[str, ast.expr]) -> Iterator[Loop]:
    if isinstance(node, _COMPREHENSIONS):
        for clause in node.generators:
            count = 0 if clause.ifs else _length(clause.iter, constants)
            yield node.lineno, node.end_lineno or node.lineno, count
    elif isinstance(node, (ast.For, ast.AsyncFor, ast.While)):
        cut_short = any(
            isinstance(n, (ast.Break, ast.Continue, ast.Return)) for n in ast.walk(node)
        )
        count = 0 if cut_short or isinstance(node, ast.While) else _length(node.iter, constants)
        yield node.lineno, node.body[-1].end_lineno or node.lineno, count


def _length(iterable: ast.expr, constants: dict[str, ast.expr]) -> int:
    match iterable:
        case ast.Call(ast.Name("range"), [stop]):
            match constants.get(stop.id) if isinstance(stop, ast.Name) else stop:
                case ast.Constant(int(count)) if count < 2**31:
                    return count
    return 0
