"""The names in an expression of the user's source, and what it does with their values."""

from __future__ import annotations

import ast
from collections.abc import Iterator

_PASSES_ON = {"values", "items", "copy"}
_WRAPS = {"list", "tuple", "dict", "sorted", "reversed", "enumerate", "zip", "iter"}
_SEVERS = {"item", "detach", "tolist", "numpy", "float", "int"}


def path_names(node: ast.AST) -> tuple[str, ...]:
    """The names and string keys along `a.b[i]["c"]`."""
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute):
        return (*path_names(node.value), node.attr)
    if isinstance(node, ast.Subscript):
        key = node.slice.value if isinstance(node.slice, ast.Constant) else None
        return (*path_names(node.value), key) if isinstance(key, str) else path_names(node.value)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return path_names(node.func.value) if node.func.attr in ("setdefault", "get") else ()
    return ()


def whole_values(node: ast.AST | None) -> Iterator[str]:
    """The names of the values that an expression hands on whole."""
    if isinstance(node, (ast.List, ast.Tuple, ast.Set, ast.Dict)):
        for item in node.values if isinstance(node, ast.Dict) else node.elts:
            yield from whole_values(item)
    elif isinstance(node, ast.Starred):
        yield from whole_values(node.value)
    elif isinstance(node, ast.Call):
        if isinstance(node.func, ast.Attribute) and node.func.attr in _PASSES_ON:
            yield from whole_values(node.func.value)
        elif isinstance(node.func, ast.Name):
            yield node.func.id  # stands for what the function returns
            for argument in node.args if node.func.id in _WRAPS else ():
                yield from whole_values(argument)
        elif isinstance(node.func, ast.Attribute):
            yield node.func.attr
    elif node and not (isinstance(node, ast.Subscript) and not is_text(node.slice)):
        yield from path_names(node)[-1:]


def called_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def is_text(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def mutated_names(node: ast.AST) -> tuple[str, ...]:
    """The tensor at the start of `average.mul_(0.9).add_(x)`."""
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if not node.func.attr.endswith("_"):
            return ()
        node = node.func.value
    return path_names(node)


def is_severed(value: ast.AST) -> bool:
    """Whether it is cut from its graph, as by `detach()` or `item()`."""
    while isinstance(value, ast.Call):
        if called_name(value) in _SEVERS:
            return not (isinstance(value.func, ast.Attribute) and value.func.attr == "float")
        value = getattr(value.func, "value", value.func)
    if isinstance(value, (ast.Tuple, ast.List)):
        return all(map(is_severed, value.elts))
    if isinstance(value, (ast.GeneratorExp, ast.ListComp)):
        return is_severed(value.elt)
    return isinstance(value, ast.Attribute) and value.attr == "data"


def mentioned_names(values: list[ast.expr]) -> frozenset[str]:
    parts = (part for value in values for part in ast.walk(value))
    return frozenset(name for part in parts for name in path_names(part)[-1:])
