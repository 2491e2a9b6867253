"""A source file's outline: the same code on the same lines, without comments or literals."""

from __future__ import annotations

import ast
import gc
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate

from opscope.capture import collector
from opscope.capture.syntax_tree import parse

_BY_NAME = ("getattr", "hasattr", "setattr")
_FORMATTED = ("JoinedStr", "TemplateStr")
_FIELDS = ("FormattedValue", "Interpolation")


@lru_cache(maxsize=256)
def outline(text: str) -> str:
    collecting = collector.pause()  # the tree has enough nodes to set it off
    try:
        literals = sorted(_literals(parse(text)))
    finally:
        if collecting:
            gc.enable()
    code = text.encode()  # in which the columns count
    starts = [0, 0, *accumulate(map(len, code.splitlines(keepends=True)))]
    pieces, done = [], 0
    for line, column, end_line, end_column, blank in literals:
        if end_line > line:
            blank = "(" + blank + "\n" * (end_line - line) + ")"
        pieces += [code[done : starts[line] + column].decode(), blank]
        done = starts[end_line] + end_column
    return re.sub(r"[ \t]*#.*", "", "".join(pieces) + code[done:].decode())


def _literals(tree: ast.AST) -> Iterator[tuple[int, int, int, int, str]]:
    """Where each literal begins and ends, and what is to stand in its place."""
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.expr) and (blank := _blank(node)):
            yield (
                node.lineno,
                node.col_offset,
                node.end_lineno or 0,
                node.end_col_offset or 0,
                blank,
            )
            continue
        children = list(ast.iter_child_nodes(node))
        match node:
            case ast.Call(ast.Name(function), [_, ast.Constant(str(name)) as attribute, *_]) if (
                function in _BY_NAME and name.isidentifier()
            ):
                children.remove(attribute)
        pending += children


def _blank(node: ast.expr) -> str | None:
    if type(node).__name__ in _FORMATTED:  # only its fields stay
        for inner in ast.walk(node):
            if isinstance(inner, ast.Constant):
                inner.value = ""
        fields = (vars(n)["value"] for n in ast.walk(node) if type(n).__name__ in _FIELDS)
        return f"(str({', '.join(f'({ast.unparse(field)})' for field in fields)}))"
    if not isinstance(node, ast.Constant) or isinstance(node.value, bool):
        return None
    if isinstance(node.value, str | bytes):
        return "''"
    if isinstance(node.value, complex):
        return "0j"
    return "0 " if isinstance(node.value, int | float) else None
