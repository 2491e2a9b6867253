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
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_MAX_LINES = 20_000
_GROWS = {"append", "appendleft", "extend", "insert", "setdefault", "put", "put_nowait", "add"}
_SHRINKS = {"pop", "popleft", "popitem"}
_PASSES_ON = {"values", "items", "copy"}
_WRAPS = {"list", "tuple", "dict", "sorted", "reversed", "enumerate", "zip", "iter"}
_LOOKS_ONLY = {"len", "bool", "isinstance", "type", "id", "print", "heappush", "heappop"}
_SEVERS = {"item", "detach", "tolist", "numpy", "float", "int"}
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


def _names(node: ast.AST) -> tuple[str, ...]:
    """The names and string keys along `a.b[i]["c"]`."""
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute):
        return (*_names(node.value), node.attr)
    if isinstance(node, ast.Subscript):
        key = node.slice.value if isinstance(node.slice, ast.Constant) else None
        return (*_names(node.value), key) if isinstance(key, str) else _names(node.value)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return _names(node.func.value) if node.func.attr in ("setdefault", "get") else ()
    return ()


def _wholes(node: ast.AST | None) -> Iterator[str]:
    """The names of the values that an expression hands on whole."""
    if isinstance(node, (ast.List, ast.Tuple, ast.Set, ast.Dict)):
        for item in node.values if isinstance(node, ast.Dict) else node.elts:
            yield from _wholes(item)
    elif isinstance(node, ast.Starred):
        yield from _wholes(node.value)
    elif isinstance(node, ast.Call):
        if isinstance(node.func, ast.Attribute) and node.func.attr in _PASSES_ON:
            yield from _wholes(node.func.value)
        elif isinstance(node.func, ast.Name):
            yield node.func.id  # stands for what the function returns
            for argument in node.args if node.func.id in _WRAPS else ():
                yield from _wholes(argument)
        elif isinstance(node.func, ast.Attribute):
            yield node.func.attr
    elif node and not (isinstance(node, ast.Subscript) and not _is_text(node.slice)):
        yield from _names(node)[-1:]


def _is_text(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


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

    def visit_For(self, node: ast.For | ast.While) -> None:
        outer = self._loop, self._seen_in_loop
        if isinstance(node, ast.For):
            self.read.update(_wholes(node.iter))
        self._loop, self._seen_in_loop = (node.lineno, node.end_lineno or node.lineno), set()
        self.generic_visit(node)
        self._loop, self._seen_in_loop = outer[0], outer[1] | self._seen_in_loop

    visit_While = visit_For

    def visit_comprehension(self, node: ast.comprehension) -> None:
        self.read.update(_wholes(node.iter))
        self.generic_visit(node)

    def visit_Return(self, node: ast.Return) -> None:
        for name in _wholes(node.value):
            self._flows[name].add(self._function)
        self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Load):
            if self._loop:
                self._seen_in_loop.add(node.id)
        elif self._loop:
            self.carried.setdefault((self._function, node.id), node.id in self._seen_in_loop)

    def visit_Subscript(self, node: ast.Subscript) -> None:
        names = _names(node)[-1:]
        if isinstance(node.ctx, ast.Del):
            self._shrunk.update(names)
        elif isinstance(node.ctx, ast.Load) and isinstance(node.slice, ast.Name):
            self.read.update(names)
        self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> None:
        for side in (node.left, *node.comparators):
            if isinstance(side, ast.Call) and _names(side.func) == ("len",) and side.args:
                self._measured.update(_names(side.args[0])[-1:])
        self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign | ast.AugAssign) -> None:
        if not node.value:
            return
        self.visit(node.value)
        targets = list(node.targets) if isinstance(node, ast.Assign) else [node.target]
        for target in targets:
            if isinstance(target, (ast.Tuple, ast.List)):
                targets += target.elts
            elif names := _names(target):
                self._assign(node, node.value, target, names)

    visit_AnnAssign = visit_AugAssign = visit_Assign

    def _assign(
        self, node: ast.stmt, value: ast.expr, target: ast.expr, names: tuple[str, ...]
    ) -> None:
        augmented, name = isinstance(node, ast.AugAssign), names[-1]
        if augmented:
            self._seen_in_loop.add(name)
        self.visit(target)
        if isinstance(target, ast.Subscript) and not _is_text(target.slice):
            how = "grow"
            if isinstance(target.slice, ast.BinOp) and isinstance(target.slice.op, ast.Mod):
                self.limited.add(name)  # a ring
        else:
            how = "gather" if isinstance(value, _COMPREHENSIONS) else "assign"
            for whole in _wholes(value):
                self._flows[whole].add(name)
        tail = isinstance(value, ast.Subscript) and isinstance(value.slice, ast.Slice)
        if tail and name in _mentions([value]):
            self.limited.add(name)  # as in `recent = recent[-10:]`
        elif not isinstance(value, ast.Constant):
            again = augmented or (how == "assign" and names in map(_names, ast.walk(value)))
            self._store(node, names, "accumulate" if again else how, "", [value])

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        function = node.func
        callee = getattr(function, "attr", None) or getattr(function, "id", "")
        keywords = {keyword.arg or "": keyword.value for keyword in node.keywords}
        values = [*node.args, *keywords.values()]
        places: list[int | str] = [*range(len(node.args)), *keywords]
        for place, value in zip(places, values, strict=True):
            self._calls += [(callee, place, name) for name in _wholes(value)]
        for option in ("create_graph", "retain_graph"):
            if getattr(keywords.get(option), "value", None) is True:
                self._store(node, (), option, callee, [])
        if callee == "heappop" and node.args:
            self._shrunk.update(_names(node.args[0])[-1:])
        elif callee in ("heappush", "setattr") and node.args:
            self._store(node, _names(node.args[0]), "grow", callee, values[1:])
        elif isinstance(function, ast.Attribute):
            names = _names(function.value)
            if callee in _SHRINKS:
                self._shrunk.update(names[-1:])
            elif values:
                how = "grow" if callee in _GROWS else "accumulate" if callee[-1] == "_" else "call"
                self._store(node, names or _mutated(function.value), how, callee, values)

    def _store(
        self,
        node: ast.stmt | ast.expr,
        names: tuple[str, ...],
        how: str,
        method: str,
        values: list[ast.expr],
    ) -> None:
        mentions = _mentions(values)
        severed = bool(values) and _is_severed(values[-1])
        lines = node.lineno, node.end_lineno or node.lineno
        where = (*lines, self._function, self._cls, self._loop)
        self.stores.append(Store(names, how, *where, method, mentions, severed))


def _mutated(node: ast.AST) -> tuple[str, ...]:
    """The tensor at the start of `average.mul_(0.9).add_(x)`."""
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if not node.func.attr.endswith("_"):
            return ()
        node = node.func.value
    return _names(node)


def _is_severed(value: ast.AST) -> bool:
    while isinstance(value, ast.Call):
        if (getattr(value.func, "attr", None) or getattr(value.func, "id", "")) in _SEVERS:
            return not (isinstance(value.func, ast.Attribute) and value.func.attr == "float")
        value = getattr(value.func, "value", value.func)
    if isinstance(value, (ast.Tuple, ast.List)):
        return all(map(_is_severed, value.elts))
    if isinstance(value, (ast.GeneratorExp, ast.ListComp)):
        return _is_severed(value.elt)
    return isinstance(value, ast.Attribute) and value.attr == "data"


def _mentions(values: list[ast.expr]) -> frozenset[str]:
    parts = (part for value in values for part in ast.walk(value))
    return frozenset(name for part in parts for name in _names(part)[-1:])
