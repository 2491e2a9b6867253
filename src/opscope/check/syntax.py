"""What the program's source shows of the work that Python or NumPy does, which runs no operator."""

from __future__ import annotations

import ast
import builtins
import inspect
import linecache
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType, ModuleType
from typing import Any

from opscope.capture.hooks.stack import Line
from opscope.capture.syntax_tree import SyntaxTree

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)


class File(SyntaxTree):
    def scope(self, node: ast.AST) -> ast.AST:
        return next(outer for outer in self.ancestors(node) if isinstance(outer, SCOPES))

    def at(self, line: int, kinds: Any) -> list[Any]:
        """Outermost first."""
        nodes: Iterator[Any] = (node for node in self.parents if isinstance(node, kinds))
        return [node for node in nodes if node.lineno <= line <= node.end_lineno]


def parsed_file(path: str) -> File:
    return _parsed("".join(linecache.getlines(path)))


_parsed = lru_cache(maxsize=16)(File)


def filling_loop(write: Line, allocation: Line | None) -> Line | None:
    """The innermost loop around the write, unless the buffer is allocated anew in each round."""
    around = parsed_file(write[0]).at(write[1], (ast.For, ast.While, ast.FunctionDef))
    if not around or isinstance(loop := around[-1], ast.FunctionDef):
        return None
    within = range(loop.lineno, loop.end_lineno + 1)
    anew = allocation and allocation[0] == write[0] and allocation[1] in within
    return None if anew else (write[0], loop.lineno)


def running_calls(file: File, frame: FrameType) -> list[ast.Call]:
    """Before Python 3.11, all those on the line."""
    calls = file.at(frame.f_lineno or 0, ast.Call)
    if where := getattr(inspect.getframeinfo(frame, 0), "positions", None):
        end = where.end_lineno, where.end_col_offset
        return [call for call in calls if (call.end_lineno, call.end_col_offset) == end]
    return calls


def resolve(node: ast.AST, frame: FrameType) -> Any:
    """A global, or an attribute of a module. Reading a frame's locals would keep them alive."""
    if isinstance(node, ast.Name):
        return frame.f_globals.get(node.id, vars(builtins).get(node.id))
    module = resolve(node.value, frame) if isinstance(node, ast.Attribute) else None
    return vars(module).get(node.attr) if type(module) is ModuleType else None  # type: ignore[attr-defined]


def follows_call(frame: FrameType, method: str) -> bool:
    """Whether the method in progress is called on the result of this one."""
    calls = running_calls(parsed_file(frame.f_code.co_filename), frame)
    receivers = (call.func.value for call in calls if isinstance(call.func, ast.Attribute))
    return any(isinstance(r, ast.Call) and getattr(r.func, "attr", "") == method for r in receivers)
