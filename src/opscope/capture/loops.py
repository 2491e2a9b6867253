"""Note the loops in the user's source, from which steps are inferred if the program has none.

Events alone cannot tell an outer loop's last line from a line that logs now and then.
"""

from __future__ import annotations

import ast
import linecache
import re
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import ModuleType

from opscope.capture.session import Session
from opscope.common.paths import Owner, owner
from opscope.log.notes.program import Loops

_MAX_LINES = 10_000  # in all, which takes about 0.1 s
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)

Loop = tuple[int, int, int]  # its first and last lines, and its iterations or 0 if unknown


def attach(session: Session) -> None:
    if session.forked:  # a worker's loop is not the program's
        return
    sources = _Sources(session)
    # The files on the stack come first, as the program may be killed before the stop.
    stack = traceback.walk_stack(sys._getframe(1))
    sources.note(frame.f_code.co_filename for frame, _ in stack)
    session.on_stop.append(sources.note_the_rest)


class _Sources:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._seen: set[str] = set()
        self._lines_left = _MAX_LINES

    def note_the_rest(self) -> None:
        if not self._session.step:
            modules = [
                module for module in list(sys.modules.values()) if type(module) is ModuleType
            ]
            self.note(vars(module).get("__file__") for module in modules)
            self.note(reversed(list(linecache.cache)))  # a notebook's cells, the latest first

    def note(self, files: Iterable[object]) -> None:
        for file in files:
            if self._lines_left <= 0:
                return
            if not isinstance(file, str) or file in self._seen or owner(file) != Owner.USER:
                continue
            self._seen.add(file)
            lines = linecache.getlines(file)
            if len(lines) <= _MAX_LINES and (loops := loops_in("".join(lines))):
                self._session.write_note(Loops(file, loops), site=0)
            self._lines_left -= len(lines)


@lru_cache(maxsize=256)
def loops_in(source: str) -> list[Loop]:
    """A loop comes before those inside it."""
    try:
        # A cell's magics are not Python, and the program has already had the source's warnings.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(re.sub(r"(?m)^%.*", "", source))
    except (SyntaxError, ValueError, RecursionError):
        return []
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
