"""What the program's source shows of the work that Python or NumPy does, which runs no operator."""

from __future__ import annotations

import ast
import builtins
import copy
import dis
import inspect
import linecache
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType, ModuleType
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
    """The call in progress, if any. Where that cannot be told, all those on the line."""
    calls = file.at(frame.f_lineno or 0, ast.Call)
    if where := getattr(inspect.getframeinfo(frame, 0), "positions", None):
        end = where.end_lineno, where.end_col_offset
        return [call for call in calls if (call.end_lineno, call.end_col_offset) == end]
    if (nodes := _instruction_nodes(file, frame.f_code)) is None:
        return calls
    return [nodes[frame.f_lasti]] if frame.f_lasti in nodes else []


@lru_cache(maxsize=256)
def _instruction_nodes(file: File, code: CodeType) -> dict[int, ast.Call] | None:
    """Python 3.10 has no columns. So the file is compiled again, with a line for each call.

    That can change the NOPs and jumps, but the calls stay in their order. None if they do not
    match, as when the source has been edited or rewritten.
    """
    wanted, (module, calls) = _call_instructions(code), _numbered_calls(file)
    codes = _code_objects(module) if module else ()
    twins = [each for each in codes if _identity(each) == _identity(code)]
    if len(twins) != 1 or len(found := _call_instructions(twins[0])) != len(wanted):
        return None
    pairs = zip(wanted, found.values(), strict=True)
    return {offset: calls[line] for offset, line in pairs if line in calls}


def _identity(code: CodeType) -> tuple[Any, ...]:
    return code.co_name, code.co_firstlineno, code.co_names


@lru_cache(maxsize=16)
def _numbered_calls(file: File) -> tuple[CodeType | None, dict[int, ast.Call]]:
    """The file's code with each call on a line past its end, and the calls by those lines."""
    calls: dict[int, ast.Call] = {}
    if not file.nodes:
        return None, calls
    past_end = max(getattr(node, "end_lineno", 0) for node in file.nodes) + 1
    # These give a function its first line, by which it is known.
    decorators = {each for node in file.nodes for each in getattr(node, "decorator_list", ())}
    try:
        tree: Any = copy.deepcopy(file.nodes[0])
        twins: Iterator[Any] = ast.walk(tree)
        for line, (node, twin) in enumerate(zip(file.nodes, twins, strict=True), past_end):
            if isinstance(node, ast.Call) and node not in decorators:
                calls[line] = node
                # A method's call has the line on which its name ends.
                twin.lineno = twin.end_lineno = twin.func.end_lineno = line
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return compile(tree, "<numbered>", "exec", dont_inherit=True), calls
    except (SyntaxError, ValueError, RecursionError):
        return None, calls


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def _call_instructions(code: CodeType) -> dict[int, int]:
    """The line of each, by its offset."""
    found, line = {}, 0
    for instruction in dis.get_instructions(code):
        line = instruction.starts_line or line
        if instruction.opname.startswith("CALL_"):
            found[instruction.offset] = line
    return found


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
