"""What the user's source does with a holder of host memory.

No operator shows that an array or a Python object was read, and a job that is killed never reaches
the line that would have read it. So the source is the only evidence. Any mention counts, unless it
is one that cannot read the contents. For tensors, whose reads are recorded, `holders/source.py`
goes the other way: only a mention that surely reads them counts.
"""

from __future__ import annotations

import ast
import linecache
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from types import ModuleType

from opscope.capture.holders import objects, roots
from opscope.capture.holders.source import ATTRIBUTE, Sources
from opscope.capture.syntax_tree import SyntaxTree
from opscope.log.notes.host import Use

_MAX_FILES, _MAX_LINES, _MAX_USES = 24, 20_000, 16
_ADDS = {"append", "appendleft", "extend", "insert", "add", "put", "put_nowait", "update"}
_ADDS |= {"heappush", "insort", "setattr"}
_LOOKUPS = {"get", "setdefault", "pop"}
_GLANCES = {"len", "bool", "isinstance", "type", "id", "qsize", "empty", "clear", "getsizeof"}
_LOADS_A_LIBRARY = {"CDLL", "PyDLL", "LoadLibrary", "load_library", "dlopen", "load", "load_inline"}
_SAVES = {"dump", "dumps", "save", "savez", "vars", "asdict", "astuple", "__dict__"}
_LINK = re.compile(r"""(\.|\[['"])?([^\W\d]\w*)""")  # a name in a path, and what leads to it
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_TESTS = (ast.If, ast.IfExp, ast.While, ast.Assert)


class _File(SyntaxTree):
    def __init__(self, name: str) -> None:
        super().__init__("".join(linecache.getlines(name)[:_MAX_LINES]))
        self.name = name
        self.by_line: dict[int, list[ast.AST]] = defaultdict(list)
        for node in self.nodes:
            self.by_line[getattr(node, "lineno", 0)].append(node)
        self.mentioned = set(map(_name, self.nodes))
        self.defined = {n.name for n in self.nodes if isinstance(n, (*_FUNCTIONS, ast.ClassDef))}


class Uses:
    """It searches the user's modules, and any other files that it is given."""

    def __init__(self, files: Iterable[str] = ()) -> None:
        self._sources = Sources()
        self._files: dict[str, _File] = {}
        self._unnamed: dict[ast.AST, bool] = {}
        frames = [frame for stack in roots.running_frames() for frame in stack]
        # The line that each running function of the user's has come to.
        self._running = {(f.f_code.co_filename, f.f_code.co_name): f.f_lineno or 0 for f in frames}
        modules = [m for m in list(sys.modules.values()) if issubclass(type(m), ModuleType)]
        loaded = [objects.module_dict(module).get("__file__", "") for module in modules]
        main = getattr(getattr(sys.modules.get("__main__"), "__loader__", None), "path", "")
        names = [*files, *(file for file, _ in self._running), main, *loaded]
        self._names = list(dict.fromkeys(filter(roots.is_users, names)))

    def of_path(self, path: str, heavy_field: str = "") -> list[Use]:
        """Those of the last name in a reference path that the user's source knows."""
        links = _LINK.findall(re.sub(r" -> \w+(?![\w(]| \w)", "", path))
        while links:
            mark, name = links.pop()
            if uses := self.of_name(name, heavy_field, is_member=bool(mark)):
                owners = self._of_owner(links[-1], is_dict=mark != ".") if links and mark else []
                return uses + owners
        return []

    def _of_owner(self, link: tuple[str, str], is_dict: bool) -> list[Use]:
        """Where a dict or an object is read whole, and the holder within it too."""
        uses = self.of_name(link[1], is_member=bool(link[0]))
        if is_dict:
            return [use for use in uses if use.how in ("whole", "call")]
        own = self.of_name("self") if link[1] != "self" else []
        return [use for use in uses + own if use.how == "whole" and use.method in _SAVES]

    def of_name(self, name: str, heavy_field: str = "", is_member: bool = False) -> list[Use]:
        """A member is an attribute or a key, and has nothing to do with a variable of its name."""
        uses = []
        for file in self._mentioning(name):
            source = self._sources[file.name]
            symbols = {(ATTRIBUTE, name)} if is_member else source.symbols.get(name, set())
            others = {alias for _, alias in source.aliases(symbols) - symbols}
            for node in file.nodes:
                is_named = _name(node) == name and not (is_member and _is_variable(file, node))
                if (is_named or _name(node) in others) and not self._is_never_run(file, node):
                    how, method = _use(file, node, heavy_field)
                    if how and (how != "assign" or is_named):
                        uses.append(_locate(file, node, how, method))
        uses = [use for use in uses if not self._is_past(use)]
        # Of very many, some of each sort are enough.
        sorts = defaultdict(list)
        for use in sorted(uses, key=lambda use: (use.file, use.line)):
            sorts[use.how, use.method in _SAVES].append(use)
        return [use for some in sorts.values() for use in some[:_MAX_USES]]

    def accumulator(self, file: str, line: int) -> str:
        """The variable that a line adds to, as `total += x` and `a = np.append(a, x)` do."""
        for node in self._file(file).by_line.get(line, ()):
            if isinstance(node, ast.AugAssign):
                return _name(node.target)
            if isinstance(node, ast.Assign):
                name = _name(node.targets[0])
                if name and name in map(_name, ast.walk(node.value)):
                    return name
        return ""

    def receiver(self, file: str, line: int) -> str:
        """The object whose method a line calls."""
        source = self._file(file)
        for node in source.by_line.get(line, ()):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
                name = _name(node.func.value)
                return "" if _is_library(source, node.func.value) or name == "self" else name
        return ""

    def _file(self, name: str) -> _File:
        if name not in self._files:
            self._files[name] = _File(name)
        return self._files[name]

    def _mentioning(self, name: str) -> list[_File]:
        word = re.compile(rf"\b{re.escape(name)}\b")
        found = [file for file in self._names if word.search("".join(linecache.getlines(file)))]
        return list(map(self._file, found[:_MAX_FILES]))

    def _is_past(self, use: Use) -> bool:
        """It came before the growth, as `logger.addHandler(...)` does, and will not come again."""
        if use.how in ("assign", "add") or use.loop or (use.function and use.how != "call"):
            return False
        return use.line < self._running.get((use.file, use.function or "<module>"), 0)

    def _is_never_run(self, file: _File, node: ast.AST) -> bool:
        """It is in a method that nothing names, of a class that no library can know."""
        function = next((a for a in file.ancestors(node) if isinstance(a, _FUNCTIONS)), None)
        cls = file.parents[function] if function else None
        if not function or not isinstance(cls, ast.ClassDef) or cls.bases:
            return False
        if function.name.startswith("__") or function.decorator_list:
            return False
        if function not in self._unnamed:
            files = self._mentioning(function.name)
            self._unnamed[function] = not any(function.name in each.mentioned for each in files)
        return self._unnamed[function]


def _name(node: ast.AST) -> str:
    """Of a variable, an attribute, or a key that is written out."""
    if isinstance(node, ast.Subscript):
        key = node.slice.value if isinstance(node.slice, ast.Constant) else None
        return key if isinstance(key, str) else ""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def _is_variable(file: _File, node: ast.AST) -> bool:
    """In the body of a class, a name is an attribute."""
    in_class = isinstance(file.parents.get(file.parents[node]), ast.ClassDef)
    return isinstance(node, ast.Name) and not in_class


def _is_library(file: _File, receiver: ast.expr) -> bool:
    """A module, or a shared library that was loaded by hand. Neither is an object with contents."""
    names = set(map(_name, ast.walk(receiver)))
    for node in file.nodes:
        if isinstance(node, ast.alias) and (node.asname or node.name.partition(".")[0]) in names:
            return True
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
            loads_one = _name(node.value.func) in _LOADS_A_LIBRARY
            if loads_one and _name(node.targets[0]) in names - {""}:
                return True
    return False


def _locate(file: _File, node: ast.AST, how: str, method: str) -> Use:
    use = Use(file.name, getattr(node, "lineno", 0), how, method=method)
    for outer in file.ancestors(node):
        if isinstance(outer, _FUNCTIONS):
            use.function = outer.name
            break
        if isinstance(outer, _LOOPS):
            use.loop = outer.lineno
    return use


def _use(file: _File, node: ast.AST, heavy_field: str) -> tuple[str, str]:
    """How a mention uses the holder, or "" if it cannot read it; and the method that it calls."""
    parent = file.parents[node]
    if not isinstance(getattr(node, "ctx", None), ast.Load):
        return ("add" if isinstance(parent, ast.AugAssign) else "assign"), ""
    if isinstance(parent, ast.Call) and parent.func is node:
        if _name(node) in file.defined:  # a function that returns it
            return _use_of_value(file, parent, heavy_field)
        return "call", "__call__"
    return _use_of_value(file, node, heavy_field)


def _use_of_value(file: _File, node: ast.AST, heavy_field: str) -> tuple[str, str]:
    parent = file.parents[node]
    outer = file.parents.get(parent)
    if isinstance(parent, ast.Subscript) and parent.value is node:
        return _use_of_item(file, parent, heavy_field), ""
    if isinstance(parent, ast.Attribute):
        method = parent.attr
        if not (isinstance(outer, ast.Call) and outer.func is parent):
            return ("whole" if isinstance(parent.ctx, ast.Load) else ""), method
        if method in _LOOKUPS:
            return ("add" if _is_added_to(file, outer) else "key"), method
        if method == "values":
            return _use_of_value(file, outer, heavy_field)
        return ("add" if method in _ADDS else "" if method in _GLANCES else "call"), method
    call = outer if isinstance(parent, ast.keyword) else parent
    if isinstance(call, ast.Call):
        callee = _name(call.func)
        # What the user's own function does with it is found under its parameter's name.
        unread = callee in _GLANCES or callee in file.defined
        if callee in _ADDS and len(call.args) > 1 and call.args[0] is node:
            return "add", callee
        return ("" if unread else "whole"), callee
    if isinstance(parent, ast.Compare):
        return ("key" if isinstance(parent.ops[0], (ast.In, ast.NotIn)) else ""), ""
    if isinstance(parent, (ast.For, ast.comprehension)) and parent.iter is node:
        scope = parent if isinstance(parent, ast.For) else outer
        return ("" if _reads_other_fields(file, parent.target, scope, heavy_field) else "whole"), ""
    if isinstance(parent, (ast.Tuple, ast.List)) and isinstance(outer, (ast.Return, ast.Assign)):
        return "", ""
    handed_on = (ast.Return, ast.Assign, ast.AnnAssign, ast.Expr)  # and found under its new name
    is_tested = isinstance(parent, (ast.BoolOp, ast.UnaryOp)) or (
        isinstance(parent, _TESTS) and parent.test is node
    )
    return ("" if is_tested or isinstance(parent, handed_on) else "whole"), ""


def _use_of_item(file: _File, item: ast.Subscript, heavy_field: str) -> str:
    if isinstance(item.ctx, ast.Del):
        return ""
    if isinstance(item.ctx, ast.Store) or _is_added_to(file, item):
        return "add"
    index = item.slice
    first = index.lower if isinstance(index, ast.Slice) else index
    if isinstance(first, ast.UnaryOp) or isinstance(index, ast.Constant):
        # The first or the last few. A key that is written out is another name, with its own uses.
        return ""
    if _is_other_field(file, item, heavy_field):
        return ""
    return "whole" if isinstance(index, ast.Slice) else "key"


def _is_added_to(file: _File, value: ast.AST) -> bool:
    """As in `table[key].append(x)`."""
    parent = file.parents[value]
    return isinstance(parent, ast.Attribute) and parent.attr in _ADDS


def _reads_other_fields(
    file: _File, variable: ast.expr, scope: ast.AST | None, heavy_field: str
) -> bool:
    if not (heavy_field and scope and isinstance(variable, ast.Name)):
        return False
    mentions = (n for n in ast.walk(scope) if isinstance(n, ast.Name) and n.id == variable.id)
    return all(n is variable or _is_other_field(file, n, heavy_field) for n in mentions)


def _is_other_field(file: _File, record: ast.AST, heavy_field: str) -> bool:
    """Whether one field is taken from the record, and it is not the one that holds the bytes."""
    field = file.parents[record]
    if not heavy_field or not isinstance(field, (ast.Attribute, ast.Subscript)):
        return False
    outer = file.parents[field]
    is_method = isinstance(outer, ast.Call) and outer.func is field
    return not is_method and _name(field) not in ("", heavy_field)
