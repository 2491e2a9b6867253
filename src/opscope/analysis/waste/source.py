"""The source files that a recording carries, and which of their statements ran."""

from __future__ import annotations

import ast
import threading
import warnings
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise

from opscope.analysis.waste.flow import Scope, Statement
from opscope.log.notes.uses import AllSources, SourceFile
from opscope.trace.model import Trace
from opscope.trace.notes import notes_of
from opscope.trace.sites import Frame

# A Dask worker analyses ranks on several threads, and Python 3.11's parser is not thread-safe.
_PARSING = threading.Lock()


class Source:
    """Each file is parsed when it is first needed."""

    def __init__(self, trace: Trace) -> None:
        self.files = {note.data.file: note.data for note in notes_of(trace, SourceFile)}
        in_notebook = any(each.cell for each in self.files.values())
        self.complete = bool(notes_of(trace, AllSources)) and not in_notebook
        self._trace = trace
        self._modules: dict[str, Scope | None] = {}

    def module(self, file: str) -> Scope | None:
        if file not in self._modules:
            self._modules[file] = _parse(self.files[file]) if file in self.files else None
        return self._modules[file]

    def has(self, frame: Frame | None) -> bool:
        return bool(frame and self.module(frame.file))

    def scopes(self) -> Iterator[Scope]:
        for module in filter(None, map(self.module, self.files)):
            yield from module.walk()

    def statement(self, frame: Frame | None) -> Statement | None:
        """The one that a frame was running. Of several on one line, the last."""
        module = self.module(frame.file) if frame else None
        if not frame or not module:
            return None
        scopes = (scope for scope in module.walk() if scope.name == frame.function)
        return next((found[-1] for scope in scopes if (found := scope.at(frame.line))), None)

    @cached_property
    def _recorded(self) -> set[tuple[str, int]]:
        return {(frame.file, frame.line) for site in self._trace.sites for frame in site.stack}

    def has_events(self, file: str, lines: Iterable[int]) -> bool:
        return any((file, line) in self._recorded for line in lines)

    def ran(self, statement: Statement) -> bool:
        """Whether anything was recorded in the innermost branch, loop or function around it."""
        file = statement.scope.file
        block = statement.branches[-1] if statement.branches else statement.scope.statements
        if not statement.branches and not statement.scope.parent:
            return True
        if statement.branches and block[0].inline:  # the events may be those of its condition
            return False
        return any(self.has_events(file, each.span) for each in block)

    @cached_property
    def imported(self) -> set[str]:
        """The files that ran because they were imported."""
        pairs = (pair for site in self._trace.sites for pair in pairwise(site.stack))
        return {inner.file for inner, outer in pairs if "importlib" in outer.file}


def _parse(source: SourceFile) -> Scope | None:
    try:
        with _PARSING, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source.text)
        for node in ast.walk(tree):
            for child in ast.iter_child_nodes(node):
                vars(child)["parent"] = node
        module = Scope(source.file, tree, None)
        module.free  # noqa: B018 (so that a tree that is too deep fails here)
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # as for a newer Python's syntax
        return None
    return module
