"""What the user's source does with each variable and attribute: where it stores, reads and evicts.

Variables go by their scope and attributes by their name, within one file. What a name of the user's
says in English counts for nothing: only the names of Python's and the libraries' functions do.
"""

from __future__ import annotations

import ast
import linecache
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from opscope.capture.syntax_tree import parse

_MAX_LINES = 20_000
_GROWS = {"append", "appendleft", "extend", "insert", "setdefault", "put", "put_nowait", "add"}
_SHRINKS = {"pop", "popleft", "popitem", "remove", "discard", "clear"}
_LOOKS_ONLY = {"len", "bool", "isinstance", "type", "id", "print", "heappush", "heappop"}
_PASSES_ON = {"values", "items", "copy"}
_WRAPS = {"list", "tuple", "dict", "sorted", "reversed", "enumerate", "zip", "iter"}
_SEVERS = {"item", "detach", "tolist", "numpy", "float", "int"}
_MEASURES = {"len", "sum", "time", "monotonic", "perf_counter", "now"}
_SAVES_OR_SAMPLES = re.compile(
    r"(torch|numpy|safetensors\.\w+)\.save\w*|(pickle|joblib|dill)\.dumps?"
    r"|(random|numpy\.random|\?)\.(sample|choices?)"
)
_COMPREHENSIONS = (ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp)
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)

ATTRIBUTE = "."  # the scope of attributes, of string keys, and of what functions return
INSTANCE = "()"  # that of a method's `self`, which goes by the name of its class
Symbol = tuple[str, str]  # a scope, which is a function's name or "" for the module, and a name
Function = ast.FunctionDef | ast.AsyncFunctionDef


class Statement(NamedTuple):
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


class _Removal(NamedTuple):
    container: Symbol
    by_key: bool  # or else of the oldest item, or of all
    function: str
    conditions: tuple[ast.expr, ...]


class Sources:
    def __init__(self) -> None:
        self._files: dict[str, Source] = {}

    def __getitem__(self, file: str) -> Source:
        if file not in self._files:
            source = self._files[file] = Source()
            lines = linecache.getlines(file)
            with suppress(SyntaxError, ValueError, RecursionError):
                source.visit(parse("".join(lines if len(lines) < _MAX_LINES else ())))
        return self._files[file]


class Source(ast.NodeVisitor):
    def __init__(self) -> None:
        self.stores: list[Statement] = []
        self.decorators: dict[int, int] = {}  # from a function's first line to its cache's
        # Whether a loop reads a variable before assigning it, and so carries it over.
        self.carried: dict[Symbol, bool] = {}
        # The lines that iterate, index or pass on a value, each with whether it takes one item.
        self.reads: dict[Symbol, dict[int, bool]] = defaultdict(dict)
        self.exported: set[Symbol] = set()  # saved, sampled, or read once it is long enough
        self.bounded: set[Symbol] = set()
        self.items_named: dict[str, set[str]] = defaultdict(set)  # as by `bucket = table[key]`
        self.symbols: dict[str, set[Symbol]] = defaultdict(set)  # by name

        self._flows: dict[Symbol, set[Symbol]] = defaultdict(set)
        self._imports: dict[str, str] = {}
        self._functions: dict[str, Function] = {}
        self._parameters: dict[str, list[Symbol]] = {}
        self._arguments: list[tuple[ast.Call, int | str, Symbol]] = []
        self._pairs: list[list[ast.expr]] = []  # of each call with two arguments
        self._removals: list[_Removal] = []
        self._guards: dict[str, list[ast.expr]] = defaultdict(list)  # of the calls of a function
        self._tests: dict[str, ast.AST] = {}  # as by `full = len(cache) > limit`
        self._counters: set[str] = set()
        self._created: set[Symbol] = set()  # as an empty container: doing so again empties it
        self._awaited: set[Symbol] = set()  # its length is compared with a limit

        self._scopes: list[tuple[str, set[str]]] = []  # the open functions, with their variables
        self._function = self._cls = ""
        self._self: Symbol | None = None
        self._loop: tuple[int, int] | None = None
        self._seen_in_loop: set[str] = set()
        self._conditions: tuple[ast.expr, ...] = ()

    def aliases(self, symbols: Iterable[Symbol]) -> set[Symbol]:
        """These, and those that their values are assigned, passed or returned to."""
        found = set(symbols)
        pending = list(found)
        while pending:
            fresh = self._flows.get(pending.pop(), set()) - found
            found |= fresh
            pending += fresh
        return found

    def pack_hook_line(self, unpack_name: str, unpack_line: int) -> int | None:
        """Where the function returns that is passed along with this unpack hook."""
        for pack, unpack in self._pairs:
            if isinstance(unpack, ast.Lambda):
                matches = unpack.lineno == unpack_line
            else:
                matches = _last_name(unpack) == unpack_name
            if matches and isinstance(pack, ast.Lambda):
                return pack.lineno
            if matches and (function := self._functions.get(_last_name(pack))):
                returns = [n.lineno for n in ast.walk(function) if isinstance(n, ast.Return)]
                return max(returns, default=function.lineno)
        return None

    def visit_Module(self, node: ast.Module) -> None:
        self.generic_visit(node)
        for call, place, symbol in self._arguments:
            callee = _called_name(call)
            if self._is_own(call):
                parameters = self._parameters[callee]
                self._flows[symbol].update(
                    p for index, p in enumerate(parameters) if place in (index, p[1])
                )
            elif callee not in _LOOKS_ONLY and callee not in _GROWS:
                self._note_read([symbol], call)
                if _SAVES_OR_SAMPLES.fullmatch(self._full_name(call.func)):
                    self.exported.add(symbol)
        self.exported |= self._awaited & self.reads.keys()
        self.bounded.update(r.container for r in self._removals if self._is_eviction(r))
        # The user's own `add` or `step_` does whatever its body says.
        self.stores = [
            store._replace(how="call") if store.method in self._functions else store
            for store in self.stores
        ]

    def _is_own(self, call: ast.Call) -> bool:
        first = _path_names(call.func)[:1]
        return _called_name(call) in self._parameters and self._imports.keys().isdisjoint(first)

    def _full_name(self, function: ast.expr) -> str:
        """With its module's real name, or "?" for a method of an unknown object."""
        first, *rest = _path_names(function) or ("",)
        if first in self._imports:
            return ".".join([self._imports[first], *rest])
        return f"?.{function.attr}" if isinstance(function, ast.Attribute) else ""

    def _is_eviction(self, removal: _Removal) -> bool:
        """A removal that waits for a limit. One that names its key must wait for a size or age."""
        callers = self._guards.get(removal.function, ()) if removal.function else ()
        conditions = [*removal.conditions, *callers]
        parts = [part for condition in conditions for part in ast.walk(condition)]
        for name in {_last_name(part) for part in parts} & self._tests.keys():
            parts += ast.walk(self._tests[name])
        operators = [op for part in parts if isinstance(part, ast.Compare) for op in part.ops]
        ordered = any(isinstance(operator, _ORDERINGS) for operator in operators)
        names = set(map(_last_name, parts))
        if operators and {"len", removal.container[1]} <= names:
            return True
        if removal.by_key:
            return ordered and bool(names & (_MEASURES | self._counters))
        return ordered or any(isinstance(part, ast.Mod) for part in parts)

    def _symbols(self, node: ast.AST) -> list[Symbol]:
        """That of the last name in `a.b[i]`, if there is one."""
        names = _path_names(node)
        if not names:
            return []
        while isinstance(node, ast.Subscript):
            node = node.value
        scope = ATTRIBUTE
        if len(names) == 1 and isinstance(node, ast.Name):
            scopes = (function for function, own in reversed(self._scopes) if names[0] in own)
            scope = next(scopes, "")
            if (scope, names[0]) == self._self:
                return [(INSTANCE, self._cls)]
        self.symbols[names[-1]].add((scope, names[-1]))
        return [(scope, names[-1])]

    def _whole_values(self, node: ast.AST | None) -> Iterator[Symbol]:
        """The values that an expression hands on whole."""
        if isinstance(node, (ast.List, ast.Tuple, ast.Set, ast.Dict)):
            for item in node.values if isinstance(node, ast.Dict) else node.elts:
                yield from self._whole_values(item)
        elif isinstance(node, (ast.Starred, ast.Await)):
            yield from self._whole_values(node.value)
        elif isinstance(node, ast.Call):
            yield ATTRIBUTE, _called_name(node)
            if isinstance(node.func, ast.Attribute) and node.func.attr in _PASSES_ON:
                yield from self._whole_values(node.func.value)
            elif isinstance(node.func, ast.Name) and node.func.id in _WRAPS:
                for argument in node.args:
                    yield from self._whole_values(argument)
        elif node and not (isinstance(node, ast.Subscript) and not _is_text(node.slice)):
            yield from self._symbols(node)

    def _note_read(self, symbols: Iterable[Symbol], node: ast.expr) -> None:
        by_key = isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Name)
        for symbol in symbols:
            self.reads[symbol].setdefault(node.lineno, by_key)

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            name = alias.name if alias.asname else alias.name.partition(".")[0]
            self._imports[alias.asname or name] = package + name

    visit_ImportFrom = visit_Import

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        outer, self._cls = self._cls, node.name
        self.generic_visit(node)
        self._cls = outer

    def visit_FunctionDef(self, node: Function) -> None:
        arguments = (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)
        names = [argument.arg for argument in arguments]
        is_static = "staticmethod" in map(_last_name, node.decorator_list)
        is_method = bool(self._cls) and not is_static and not self._function
        if is_method and names:
            self._self = node.name, names[0]
        callee = self._cls if node.name == "__init__" else node.name
        self._parameters[callee] = [(node.name, name) for name in names[is_method:]]
        self._functions[node.name] = self._tests[node.name] = node
        for decorator in node.decorator_list:
            if "cache" in ast.dump(decorator):
                self.decorators[node.decorator_list[0].lineno] = decorator.lineno
        outer = self._function, self._loop, self._seen_in_loop, self._conditions
        self._function, self._loop, self._seen_in_loop = node.name, None, set()
        self._conditions = ()
        self._scopes.append((node.name, {*names, *_assigned_names(node)}))
        self.generic_visit(node)
        self._scopes.pop()
        self._function, self._loop, self._seen_in_loop, self._conditions = outer

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_If(self, node: ast.If) -> None:
        outer = self._conditions
        self._conditions += (node.test,)
        self.generic_visit(node)
        if not isinstance(node.body[-1], (ast.Return, ast.Break, ast.Continue)):
            self._conditions = outer

    def visit_For(self, node: ast.For | ast.AsyncFor | ast.While) -> None:
        loop, seen, conditions = self._loop, self._seen_in_loop, self._conditions
        if not isinstance(node, ast.While):
            self._note_read(self._whole_values(node.iter), node.iter)
        elif not any(hasattr(statement, "body") for statement in node.body):
            self._conditions += (node.test,)  # a short loop, and not the program's main one
        self._loop, self._seen_in_loop = (node.lineno, node.end_lineno or node.lineno), set()
        self.generic_visit(node)
        self._loop, self._seen_in_loop = loop, seen | self._seen_in_loop
        self._conditions = conditions

    visit_AsyncFor = visit_While = visit_For

    def visit_comprehension(self, node: ast.comprehension) -> None:
        self._note_read(self._whole_values(node.iter), node.iter)
        self.generic_visit(node)

    def visit_Return(self, node: ast.Return) -> None:
        for symbol in self._whole_values(node.value):
            self._flows[symbol].add((ATTRIBUTE, self._function))
        self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> None:
        if self._loop and isinstance(node.ctx, ast.Load):
            self._seen_in_loop.add(node.id)
        elif self._loop:
            self.carried.setdefault((self._function, node.id), node.id in self._seen_in_loop)

    def visit_Subscript(self, node: ast.Subscript) -> None:
        index = node.slice
        if isinstance(node.ctx, ast.Del):
            if isinstance(getattr(index, "upper", None), ast.UnaryOp):  # `del recent[:-10]`
                self.bounded.update(self._symbols(node))
            self._remove(node, by_key=not isinstance(index, (ast.Constant, ast.Slice)))
        elif isinstance(node.ctx, ast.Load) and isinstance(index, (ast.Name, ast.Slice)):
            only_the_tail = isinstance(getattr(index, "lower", None), ast.UnaryOp)  # `[-5:]`
            if not only_the_tail:
                self._note_read(self._symbols(node), node)
        self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> None:
        self._awaited.update(self._limited_lengths(node))
        self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign | ast.AugAssign) -> None:
        if not node.value:
            return
        self.visit(node.value)
        targets = list(node.targets) if isinstance(node, ast.Assign) else [node.target]
        for target in targets:
            if isinstance(target, (ast.Tuple, ast.List)):
                targets += target.elts
            elif _path_names(target):
                self._assign(node, node.value, target)

    visit_AnnAssign = visit_AugAssign = visit_Assign

    def _assign(self, node: ast.stmt, value: ast.expr, target: ast.expr) -> None:
        names, (symbol,) = _path_names(target), self._symbols(target)
        augmented, name = isinstance(node, ast.AugAssign), names[-1]
        if augmented:
            self._seen_in_loop.add(name)
            self._counters.add(name)
        self.visit(target)
        if isinstance(target, ast.Subscript) and not _is_text(target.slice):
            how = "grow"
            self._add(target)
            if isinstance(target.slice, ast.BinOp) and isinstance(target.slice.op, ast.Mod):
                self.bounded.add(symbol)  # a ring
        else:
            how = "gather" if isinstance(value, _COMPREHENSIONS) else "assign"
            for whole in self._whole_values(value):
                self._flows[whole].add(symbol)
            if isinstance(value, (ast.Subscript, ast.Call)) and _path_names(value):
                self.items_named[_last_name(value)].add(name)
            elif isinstance(value, (ast.Compare, ast.BoolOp)):
                self._tests[name] = value
        is_slice = isinstance(value, ast.Subscript) and isinstance(value.slice, ast.Slice)
        if is_slice and name in _mentioned_names([value]):
            self.bounded.add(symbol)  # as in `recent = recent[-10:]`
        elif _is_empty(value):
            if how == "assign" and symbol in self._created:
                self._remove(target, by_key=False)
            self._created.add(symbol)
        else:
            again = augmented or (how == "assign" and names in map(_path_names, ast.walk(value)))
            self._store(node, names, "accumulate" if again else how, "", [value])

    def visit_Call(self, node: ast.Call) -> None:
        function, callee = node.func, _called_name(node)
        keywords = {keyword.arg or "": keyword.value for keyword in node.keywords}
        values = [*node.args, *keywords.values()]
        receiver = function.value if isinstance(function, ast.Attribute) else None
        # `table[key].append(x)` does not read the table.
        feeds_an_item = callee in _GROWS and isinstance(receiver, ast.Subscript)
        for part in values if feeds_an_item else (function, *values):
            self.visit(part)
        places: list[int | str] = [*range(len(node.args)), *keywords]
        for place, value in zip(places, values, strict=True):
            self._arguments += [(node, place, symbol) for symbol in self._whole_values(value)]
        self._guards[callee] += self._conditions
        if len(values) == 2:
            self._pairs.append(values)
        for option in ("create_graph", "retain_graph"):
            if getattr(keywords.get(option), "value", None) is True:
                self._store(node, (), option, callee, [])
        if callee == "heappop" and node.args:
            self._remove(node.args[0], by_key=False)
        elif callee in ("heappush", "setattr") and node.args:
            self._store(node, _path_names(node.args[0]), "grow", callee, values[1:])
        elif receiver is None:
            self._store(node, (), "call", callee, values)
        elif callee in _SHRINKS:
            self._remove(receiver, by_key=not all(isinstance(v, ast.Constant) for v in values))
        elif not (callee == "setdefault" and values and _is_empty(values[-1])):
            how = "grow" if callee in _GROWS else "accumulate" if callee[-1] == "_" else "call"
            if callee in _GROWS:
                self._add(receiver)
            names = _path_names(receiver) or _mutated_names(receiver)
            self._store(node, names if values else (), how, callee, values)

    def _add(self, container: ast.AST) -> None:
        """One that is fed only while it is short enough has a bound."""
        parts = (part for condition in self._conditions for part in ast.walk(condition))
        limited = {symbol for part in parts for symbol in self._limited_lengths(part)}
        self.bounded |= limited.intersection(self._symbols(container))

    def _limited_lengths(self, node: ast.AST) -> list[Symbol]:
        """The containers whose length it compares with a limit, and not just to see if empty."""
        sides = (node.left, *node.comparators) if isinstance(node, ast.Compare) else ()
        if any(getattr(side, "value", None) in (0, 1) for side in sides):
            return []
        lengths = [s for s in sides if isinstance(s, ast.Call) and _called_name(s) == "len"]
        return [symbol for call in lengths for arg in call.args for symbol in self._symbols(arg)]

    def _remove(self, container: ast.AST, by_key: bool) -> None:
        for symbol in self._symbols(container):
            self._removals.append(_Removal(symbol, by_key, self._function, self._conditions))

    def _store(
        self,
        node: ast.stmt | ast.expr,
        names: tuple[str, ...],
        how: str,
        method: str,
        values: list[ast.expr],
    ) -> None:
        severed = bool(values) and _is_severed(values[-1])
        lines = node.lineno, node.end_lineno or node.lineno
        where = (*lines, self._function, self._cls, self._loop)
        self.stores.append(Statement(names, how, *where, method, _mentioned_names(values), severed))


def _path_names(node: ast.AST) -> tuple[str, ...]:
    """The names and string keys along `a.b[i]["c"]`."""
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute):
        return (*_path_names(node.value), node.attr)
    if isinstance(node, ast.Subscript):
        key = node.slice.value if isinstance(node.slice, ast.Constant) else None
        return (*_path_names(node.value), key) if isinstance(key, str) else _path_names(node.value)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return _path_names(node.func.value) if node.func.attr in ("setdefault", "get") else ()
    return ()


def _last_name(node: ast.AST) -> str:
    return names[-1] if (names := _path_names(node)) else ""


def _called_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _mutated_names(node: ast.AST) -> tuple[str, ...]:
    """The tensor at the start of `average.mul_(0.9).add_(x)`."""
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if not node.func.attr.endswith("_"):
            return ()
        node = node.func.value
    return _path_names(node)


def _mentioned_names(values: list[ast.expr]) -> frozenset[str]:
    return frozenset(_last_name(part) for value in values for part in ast.walk(value)) - {""}


def _assigned_names(function: Function) -> set[str]:
    parts = list(ast.walk(function))
    assigned = {p.id for p in parts if isinstance(p, ast.Name) and not isinstance(p.ctx, ast.Load)}
    declared = (p.names for p in function.body if isinstance(p, (ast.Global, ast.Nonlocal)))
    return assigned.difference(*declared)


def _is_text(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _is_empty(value: ast.expr) -> bool:
    """Whether it is a constant or a new container."""
    if isinstance(value, ast.Call):
        return _called_name(value) in ("list", "dict", "set", "deque") and not value.args
    items = getattr(value, "elts", getattr(value, "keys", None))
    return isinstance(value, ast.Constant) or items == []


def _is_severed(value: ast.AST) -> bool:
    """Whether it is cut from its graph, as by `detach()` or `item()`."""
    while isinstance(value, ast.Call):
        if _called_name(value) in _SEVERS:
            return not (isinstance(value.func, ast.Attribute) and value.func.attr == "float")
        value = getattr(value.func, "value", value.func)
    if isinstance(value, (ast.Tuple, ast.List)):
        return all(map(_is_severed, value.elts))
    if isinstance(value, (ast.GeneratorExp, ast.ListComp)):
        return _is_severed(value.elt)
    return isinstance(value, ast.Attribute) and value.attr == "data"
