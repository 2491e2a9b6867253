"""What the user's source does with each name: where it stores, and whether it reads.

Everything goes by the spelling of names, within one file. That is evidence, not proof: it chooses
among lines, and clears memory that the program uses where no operator shows it.
"""

from __future__ import annotations

import ast
import linecache
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from opscope.capture.holders.expressions import (
    called_name,
    is_severed,
    is_text,
    mentioned_names,
    mutated_names,
    path_names,
    whole_values,
)

_MAX_LINES = 20_000
_GROWS = {"append", "appendleft", "extend", "insert", "setdefault", "put", "put_nowait", "add"}
_SHRINKS = {"pop", "popleft", "popitem"}
_LOOKS_ONLY = {"len", "bool", "isinstance", "type", "id", "print", "heappush", "heappop"}
_EXPORTS = re.compile(r"save|dump|write|send|sample|choice")
_COMPREHENSIONS = (ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp)


class Store(NamedTuple):
    """A statement that may leave a value in the keeping of `names`, as in `self.log["loss"]`."""

    names: tuple[str, ...]
    how: str  # "grow", "accumulate", "assign", "gather", "call", or a keyword such as retain_graph
    line: int
    last_line: int
    function: str
    cls: str
    loop: tuple[int, int] | None
    method: str
    mentions: frozenset[str]  # the names in the value
    severed: bool  # the value is cut from its graph


class Sources:
    def __init__(self) -> None:
        self._files: dict[str, Source] = {}

    def __getitem__(self, file: str) -> Source:
        if file not in self._files:
            source = self._files[file] = Source()
            lines = linecache.getlines(file)
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    source.visit(ast.parse("".join(lines if len(lines) < _MAX_LINES else ())))
            except (SyntaxError, ValueError, RecursionError):
                pass
        return self._files[file]


class Source(ast.NodeVisitor):
    def __init__(self) -> None:
        self.stores: list[Store] = []
        self.decorators: dict[int, int] = {}  # from a function's first line to its cache's
        # By function and name: whether a loop reads it before assigning it, and so carries it over.
        self.carried: dict[tuple[str, str], bool] = {}
        self.read: set[str] = set()  # iterated, indexed or given to a function from elsewhere
        self.exported: set[str] = set()  # saved, or sampled from
        self.limited: set[str] = set()  # its length is tested, and it is made shorter
        self._flows: dict[str, set[str]] = defaultdict(set)
        self._parameters: dict[str, list[str]] = {}
        self._calls: list[tuple[str, int | str, str]] = []
        self._measured: set[str] = set()
        self._shrunk: set[str] = set()
        self._function = self._cls = ""
        self._loop: tuple[int, int] | None = None
        self._seen_in_loop: set[str] = set()

    def aliases(self, names: Iterable[str]) -> set[str]:
        """These names, and those that their values are assigned, passed or returned to."""
        found = set(names)
        pending = list(found)
        while pending:
            fresh = self._flows.get(pending.pop(), set()) - found
            found |= fresh
            pending += fresh
        return found

    def visit_Module(self, node: ast.Module) -> None:
        self.generic_visit(node)
        for callee, place, name in self._calls:
            parameters = self._parameters.get(callee)
            if parameters is None:
                if callee not in _LOOKS_ONLY and callee not in _GROWS:
                    self.read.add(name)
            elif isinstance(place, str):
                self._flows[name].add(place)
            else:
                self._flows[name].update(parameters[place : place + 1])
            if _EXPORTS.search(callee):
                self.exported.add(name)
        self.limited |= self._measured & self._shrunk

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        outer, self._cls = self._cls, node.name
        self.generic_visit(node)
        self._cls = outer

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        names = [argument.arg for argument in (*node.args.posonlyargs, *node.args.args)]
        callee = self._cls if node.name == "__init__" else node.name
        self._parameters[callee] = [name for name in names if name not in ("self", "cls")]
        for decorator in node.decorator_list:
            if "cache" in ast.dump(decorator):
                self.decorators[node.decorator_list[0].lineno] = decorator.lineno
        outer = self._function, self._loop, self._seen_in_loop
        self._function, self._loop, self._seen_in_loop = node.name, None, set()
        self.generic_visit(node)
        self._function, self._loop, self._seen_in_loop = outer

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_For(self, node: ast.For | ast.AsyncFor | ast.While) -> None:
        outer = self._loop, self._seen_in_loop
        if not isinstance(node, ast.While):
            self.read.update(whole_values(node.iter))
        self._loop, self._seen_in_loop = (node.lineno, node.end_lineno or node.lineno), set()
        self.generic_visit(node)
        self._loop, self._seen_in_loop = outer[0], outer[1] | self._seen_in_loop

    visit_AsyncFor = visit_While = visit_For

    def visit_comprehension(self, node: ast.comprehension) -> None:
        self.read.update(whole_values(node.iter))
        self.generic_visit(node)

    def visit_Return(self, node: ast.Return) -> None:
        for name in whole_values(node.value):
            self._flows[name].add(self._function)
        self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Load):
            if self._loop:
                self._seen_in_loop.add(node.id)
        elif self._loop:
            self.carried.setdefault((self._function, node.id), node.id in self._seen_in_loop)

    def visit_Subscript(self, node: ast.Subscript) -> None:
        names = path_names(node)[-1:]
        if isinstance(node.ctx, ast.Del):
            self._shrunk.update(names)
        elif isinstance(node.ctx, ast.Load) and isinstance(node.slice, (ast.Name, ast.Slice)):
            only_tail = isinstance(getattr(node.slice, "lower", None), ast.UnaryOp)  # `[-5:]`
            self.read.update(() if only_tail else names)
        self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> None:
        for side in (node.left, *node.comparators):
            if isinstance(side, ast.Call) and path_names(side.func) == ("len",) and side.args:
                self._measured.update(path_names(side.args[0])[-1:])
        self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign | ast.AugAssign) -> None:
        if not node.value:
            return
        self.visit(node.value)
        targets = list(node.targets) if isinstance(node, ast.Assign) else [node.target]
        for target in targets:
            if isinstance(target, (ast.Tuple, ast.List)):
                targets += target.elts
            elif names := path_names(target):
                self._assign(node, node.value, target, names)

    visit_AnnAssign = visit_AugAssign = visit_Assign

    def _assign(
        self, node: ast.stmt, value: ast.expr, target: ast.expr, names: tuple[str, ...]
    ) -> None:
        augmented, name = isinstance(node, ast.AugAssign), names[-1]
        if augmented:
            self._seen_in_loop.add(name)
        self.visit(target)
        if isinstance(target, ast.Subscript) and not is_text(target.slice):
            how = "grow"
            if isinstance(target.slice, ast.BinOp) and isinstance(target.slice.op, ast.Mod):
                self.limited.add(name)  # a ring
        else:
            how = "gather" if isinstance(value, _COMPREHENSIONS) else "assign"
            for whole in whole_values(value):
                self._flows[whole].add(name)
        tail = isinstance(value, ast.Subscript) and isinstance(value.slice, ast.Slice)
        if tail and name in mentioned_names([value]):
            self.limited.add(name)  # as in `recent = recent[-10:]`
        elif not isinstance(value, ast.Constant):
            again = augmented or (how == "assign" and names in map(path_names, ast.walk(value)))
            self._store(node, names, "accumulate" if again else how, "", [value])

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        function, callee = node.func, called_name(node)
        keywords = {keyword.arg or "": keyword.value for keyword in node.keywords}
        values = [*node.args, *keywords.values()]
        places: list[int | str] = [*range(len(node.args)), *keywords]
        for place, value in zip(places, values, strict=True):
            self._calls += [(callee, place, name) for name in whole_values(value)]
        for option in ("create_graph", "retain_graph"):
            if getattr(keywords.get(option), "value", None) is True:
                self._store(node, (), option, callee, [])
        if callee == "heappop" and node.args:
            self._shrunk.update(path_names(node.args[0])[-1:])
        elif callee in ("heappush", "setattr") and node.args:
            self._store(node, path_names(node.args[0]), "grow", callee, values[1:])
        elif isinstance(function, ast.Attribute):
            names = path_names(function.value)
            if callee in _SHRINKS:
                self._shrunk.update(names[-1:])
            elif values:
                how = "grow" if callee in _GROWS else "accumulate" if callee[-1] == "_" else "call"
                self._store(node, names or mutated_names(function.value), how, callee, values)

    def _store(
        self,
        node: ast.stmt | ast.expr,
        names: tuple[str, ...],
        how: str,
        method: str,
        values: list[ast.expr],
    ) -> None:
        mentions = mentioned_names(values)
        severed = bool(values) and is_severed(values[-1])
        lines = node.lineno, node.end_lineno or node.lineno
        where = (*lines, self._function, self._cls, self._loop)
        self.stores.append(Store(names, how, *where, method, mentions, severed))
