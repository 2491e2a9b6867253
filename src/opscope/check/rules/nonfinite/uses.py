"""What the program's source shows of the fate of a NaN that has become a Python number.

Functions are told apart by the objects that their names stand for. The program's own names only
link a value to its later uses.
"""

from __future__ import annotations

import ast
import inspect
import math
import sys
from collections.abc import Iterator
from enum import IntEnum
from types import FrameType
from typing import Any

from opscope.check.syntax import SCOPES, File, parsed_file, resolve, running_calls
from opscope.common.paths import Owner, owner

_BRANCHES = (ast.If, ast.IfExp, ast.While)
_EXITS = (ast.Continue, ast.Break, ast.Return, ast.Raise)
_NUMERIC_MODULES = ("math", "cmath", "numpy", "pandas", "torch")
_TESTS = ("isnan", "isinf", "isfinite", "isna", "notna", "isnull", "notnull", "masked_invalid")
_MOST_DEPTH = 4  # of callers and callees that a value is followed into


def passes_literal_nan(frame: FrameType) -> bool:
    """Whether the call in progress spells out a NaN, as `tensor([1, math.nan])` does."""
    for call in running_calls(parsed_file(frame.f_code.co_filename), frame):
        for node in ast.walk(call):
            if isinstance(node, ast.Call) and resolve(node.func, frame) is float:
                if any(str(getattr(text, "value", "")).lower() == "nan" for text in node.args):
                    return True
            elif isinstance(node, ast.Attribute) or resolve(node, frame) is math.nan:
                value = resolve(node, frame)
                if type(value) is float and math.isnan(value):
                    return True
    return False


class Use(IntEnum):
    """What becomes of a number that may be NaN."""

    OTHER = 0  # it is printed, stored or passed on
    COMPARED = 1  # and used only where that comparison has had its say
    TESTED = 2  # for being finite, or given to a function that passes over NaNs


_uses: dict[tuple[Any, ...], Use] = {}


def use_of_result(
    frame: FrameType | None, item: int | None = None, depth: int = _MOST_DEPTH
) -> Use:
    """For the value of the call in progress, or for one `item` of the tuple that it returns."""
    while frame and owner(frame.f_code.co_filename) == Owner.RUNTIME:
        frame = frame.f_back
    if not frame or not depth:
        return Use.OTHER
    key = frame.f_code.co_filename, frame.f_code, frame.f_lasti, item
    if key in _uses:
        return _uses[key]
    file = parsed_file(frame.f_code.co_filename)
    follower = _Follower(file, frame, depth)
    uses = (follower.follow(call, item) for call in running_calls(file, frame))
    use = max(uses, default=Use.OTHER)
    if not follower.returned:  # or else it depends on the caller
        _uses[key] = use
    return use


class _Follower:
    """Follows one value through a function, in the order of the source."""

    def __init__(self, file: File, frame: FrameType, depth: int, running: bool = True) -> None:
        self._file, self._frame, self._depth = file, frame, depth
        self._running = running  # the function is the frame's, and not one that it will call
        self._names: set[str] = set()  # those that hold the value, or one computed from it
        self._verdicts: set[str] = set()  # those that hold the result of comparing it
        self._guards: set[ast.AST] = set()  # the branches that such a result decides
        self.returned = False

    def follow(self, call: ast.Call, item: int | None) -> Use:
        tests = (branch.test for branch in self._branches_around(call))
        if any(_tests_finiteness(test, self._frame) for test in tests):
            return Use.TESTED  # as in a message that the step is skipped
        self._names.clear()
        use = self._climb(call, item)
        return self._follow_names(self._file.scope(call), call.lineno) if use is None else use

    def _follow_names(self, scope: ast.AST, line: int) -> Use:
        later = [node for node in ast.walk(scope) if isinstance(node, ast.Name)]
        compared = False
        for name in sorted(later, key=lambda name: (name.lineno, name.col_offset)):
            is_read = name.lineno > line and isinstance(name.ctx, ast.Load)
            if not is_read or self._file.scope(name) is not scope:
                continue
            if name.id in self._verdicts:
                self._guard(name)
            elif name.id in self._names and self._guards.isdisjoint(self._branches_around(name)):
                use = self._climb(name)
                if use is Use.OTHER or use is Use.TESTED:
                    return use
                compared |= use is Use.COMPARED
            if any(map(_leaves_on_nan, self._guards)):
                break
        return Use.COMPARED if compared else Use.OTHER

    def _climb(self, node: ast.AST, item: int | None = None) -> Use | None:
        """From a value to its use. None if that only gives it a name."""
        frame = self._frame
        for parent in self._file.ancestors(node):
            match parent:
                case ast.Compare() | ast.Subscript() | ast.IfExp() if _tests_finiteness(
                    parent, frame
                ):
                    return Use.TESTED
                case ast.comprehension() if _tests_finiteness(self._file.parents[parent], frame):
                    return Use.TESTED
                case ast.Compare():
                    self._guard(parent)
                    return Use.COMPARED
                case ast.Call() if node is not parent.func:
                    if (name := _numeric_function(parent, frame)) is None:
                        return self._enter(parent, node)
                    if name in _TESTS or name.startswith("nan"):
                        return Use.TESTED
                case ast.Tuple(elts=items):
                    item = items.index(node)  # type: ignore[arg-type]
                case (
                    ast.Assign(targets=[target])
                    | ast.AugAssign(target=target)
                    | ast.For(target=target)
                ):
                    if isinstance(target, ast.Tuple) and item is not None:
                        target = target.elts[min(item, len(target.elts) - 1)]
                    if not isinstance(target, ast.Name):
                        return Use.OTHER
                    self._names.add(target.id)
                    return None
                case ast.Return() if self._running:
                    self.returned = True
                    return use_of_result(frame.f_back, item, self._depth - 1)
                case _ if not isinstance(parent, ast.expr) or isinstance(parent, ast.JoinedStr):
                    break
            node = parent
        return Use.OTHER

    def _enter(self, call: ast.Call, argument: Any) -> Use:
        """Follow an argument into a function of the same file."""
        function = resolve(call.func, self._frame)
        code = function.__code__ if inspect.isfunction(function) else None
        if not code or code.co_filename != self._frame.f_code.co_filename or self._depth < 2:
            return Use.OTHER
        definitions = self._file.at(code.co_firstlineno, ast.FunctionDef)
        if not definitions or (position := call.args.index(argument)) >= code.co_argcount:
            return Use.OTHER
        inner = _Follower(self._file, self._frame, self._depth - 1, running=False)
        inner._names.add(code.co_varnames[position])
        if use := inner._follow_names(definitions[-1], code.co_firstlineno):
            self._guard(call)
        return use

    def _guard(self, verdict: ast.AST) -> None:
        for outer in self._file.ancestors(verdict):
            if isinstance(outer, _BRANCHES):
                self._guards.add(outer)
            elif isinstance(outer, ast.Assign):
                self._verdicts.update(t.id for t in outer.targets if isinstance(t, ast.Name))
            if isinstance(outer, ast.stmt):
                break

    def _branches_around(self, node: ast.AST) -> Iterator[Any]:
        """Those in whose arms it lies, within its function."""
        for outer in self._file.ancestors(node):
            if isinstance(outer, SCOPES):
                break
            if isinstance(outer, _BRANCHES) and node is not outer.test:
                yield outer
            node = outer


def _tests_finiteness(test: ast.AST, frame: FrameType) -> bool:
    for node in ast.walk(test):
        if isinstance(node, ast.Call) and _numeric_function(node, frame) in _TESTS:
            return True
        if isinstance(node, ast.Compare) and ast.dump(node.left) == ast.dump(node.comparators[0]):
            return True
    return False


def _numeric_function(call: ast.Call, frame: FrameType) -> str | None:
    """Its own name, if the call is of a function on numbers and not of the program's."""
    function = resolve(call.func, frame)
    if any(function is known for known in (min, max, abs, float, sum)):
        return function.__name__
    if function is None and isinstance(call.func, ast.Attribute):  # a tensor's method
        return call.func.attr if call.func.attr in _TESTS else None
    if not (inspect.isroutine(function) or type(function).__module__.startswith("numpy")):
        return None
    module = getattr(function, "__module__", None) or type(function).__module__
    known = module.partition(".")[0] in _NUMERIC_MODULES
    return getattr(function, "__name__", None) if known else None


def gives_up_on_nan(frame: FrameType) -> bool:
    """Whether the next test for finiteness ends the loop, where another would skip one round."""
    file, line = parsed_file(frame.f_code.co_filename), frame.f_lineno or 0
    if not (running := file.at(line, ast.stmt)):
        return False
    checks = (n for n in ast.walk(file.scope(running[-1])) if isinstance(n, (ast.If, ast.Assert)))
    tests = [n for n in checks if (n.end_lineno or 0) >= line and _tests_finiteness(n.test, frame)]
    test = min(tests, key=lambda node: node.lineno, default=None)
    if not isinstance(test, ast.If):
        return test is not None
    in_loop = any(isinstance(outer, (ast.For, ast.While)) for outer in file.ancestors(test))
    ends = (ast.Break, ast.Raise, ast.Return) if in_loop else (ast.Raise,)
    return any(
        isinstance(node, ends)
        or (isinstance(node, ast.Call) and resolve(node.func, frame) is sys.exit)
        for node in ast.walk(test)
    )


def _leaves_on_nan(branch: Any) -> bool:
    """As `if not x < limit: continue` does, since every comparison with a NaN is false."""
    negated = isinstance(branch.test, ast.UnaryOp) and isinstance(branch.test.op, ast.Not)
    taken = branch.body if negated else branch.orelse
    return isinstance(taken, list) and bool(taken) and isinstance(taken[-1], _EXITS)
