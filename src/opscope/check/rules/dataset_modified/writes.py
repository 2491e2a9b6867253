"""What the source of a statement shows of how it writes an array."""

from __future__ import annotations

import ast
from enum import Enum
from typing import NamedTuple

from opscope.capture.hooks.stack import Line
from opscope.check.syntax import File, parsed_file


class WriteKind(Enum):
    UNKNOWN = "made by a call"
    UPDATE = "it computes the new values from the old"
    PATCH = "it stores into a part"
    REPLACE = "it stores a whole array, or a whole item of one"


class Write(NamedTuple):
    line: Line | None
    kind: WriteKind
    direct: bool  # it names an object's attribute, and so is not unaware of a view


def write_at(line: Line | None) -> Write:
    """How the statement at a line writes an array, given that it does."""
    file = parsed_file(line[0]) if line else None
    statements = file.at(line[1], ast.stmt) if file and line else []
    statement = statements[-1] if statements else None
    if isinstance(statement, ast.AugAssign):
        return Write(line, WriteKind.UPDATE, _is_attribute(statement.target))
    if file and isinstance(statement, ast.Assign):
        stores = (node for each in statement.targets for node in ast.walk(each))
        if target := next((node for node in stores if isinstance(node, ast.Subscript)), None):
            return Write(line, _kind_of_store(file, statement, target), _is_attribute(target))
    if isinstance(call := getattr(statement, "value", None), ast.Call):
        for out in (keyword.value for keyword in call.keywords if keyword.arg == "out"):
            updates = any(_mentions(argument, {ast.unparse(out)}) for argument in call.args)
            return Write(
                line, WriteKind.UPDATE if updates else WriteKind.REPLACE, _is_attribute(out)
            )
        if isinstance(call.func, ast.Attribute):
            return Write(line, WriteKind.UNKNOWN, _is_attribute(call.func.value))
    return Write(line, WriteKind.UNKNOWN, False)


def _kind_of_store(file: File, statement: ast.Assign, target: ast.Subscript) -> WriteKind:
    derived = {ast.unparse(target.value)}
    earlier = (node for node in ast.walk(file.scope(statement)) if isinstance(node, ast.Assign))
    for each in sorted(earlier, key=lambda node: node.lineno):
        for name in each.targets if each.lineno < statement.lineno else ():
            if isinstance(name, ast.Name) and name.id != ast.unparse(target.value):
                (derived.add if _mentions(each.value, derived) else derived.discard)(name.id)
    if _mentions(statement.value, derived):
        return WriteKind.UPDATE
    index = target.slice.elts if isinstance(target.slice, ast.Tuple) else [target.slice]
    chosen = [part for part in index if ast.unparse(part) not in (":", "...")]
    one_item = len(chosen) == 1 and chosen[0] is index[0] and not isinstance(index[0], ast.Slice)
    whole = not chosen or (one_item and isinstance(target.value, ast.Attribute))
    return WriteKind.REPLACE if whole else WriteKind.PATCH


def _mentions(node: ast.AST, texts: set[str]) -> bool:
    """Whether it uses the values of one of these expressions, and not only their shape."""
    if isinstance(node, ast.Attribute) and node.attr in ("shape", "size", "dtype", "device"):
        return False
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "len":
        return False
    if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)) and ast.unparse(node) in texts:
        return True
    return any(_mentions(child, texts) for child in ast.iter_child_nodes(node))


def _is_attribute(node: ast.AST) -> bool:
    while isinstance(node, ast.Subscript):
        node = node.value
    return isinstance(node, ast.Attribute)
