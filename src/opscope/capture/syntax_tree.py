"""Parse the running program's source, unnoticed by the program."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator


def parse(text: str) -> ast.Module:
    """The program has had the warnings already, and may since have turned them into errors."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text)


class SyntaxTree:
    """The nodes of a file, outermost first, and their parents. Invalid source has none."""

    def __init__(self, text: str) -> None:
        try:
            self.nodes = list(ast.walk(parse(text)))
        except (SyntaxError, ValueError, RecursionError):
            self.nodes = []
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node
