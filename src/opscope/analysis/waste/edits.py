"""Turn a fix into edits of the source, if the source shows that they are safe.

The recording tells what did happen. These checks cover what could: a branch that did not run, one
more turn of a loop, a callback, an exception handler. Each raises Unproven when in doubt.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from opscope.analysis.results import Edit
from opscope.analysis.waste.flow import Scope, Statement, reachable, readers, while_bound
from opscope.analysis.waste.program import Lines, Stack
from opscope.analysis.waste.source import Source
from opscope.analysis.waste.syntax import key, parent_of, path
from opscope.analysis.waste.variables import (
    Aliases,
    Unproven,
    Usage,
    Variable,
    altered,
    data_mentions,
    is_stored_whole,
    lines_of,
    may_read_data,
    mentioning,
    stores,
)
from opscope.trace.sites import Frame

_JUMPS = (ast.Return, ast.Raise, ast.Break, ast.Continue)
_LOOPS = (ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.SetComp, ast.DictComp)
_BACKWARD = {".backward", ".manual_backward", ".autograd", "grad"}
_READS_GRADIENTS = re.compile(r"\.?(grad|clip_grad\w*|unscale_)")
_SETS_STATE = re.compile(r"\.(set_\w+|\w*seed\w*)")  # as `torch.manual_seed` does
_SHARED_STATE = (
    ({"random", ".random"}, {"random", ".random"}),  # Python's and NumPy's generators
    ({"open", ".load"}, {"open", ".save", ".dump"}),  # files
)


@dataclass
class Plan:
    edits: list[Edit] = field(default_factory=list)
    after: Statement | None = None  # the one after which the memory is let go
    holding: Lines = field(default_factory=set)  # the lines that can run before then
    reading: Lines = field(default_factory=set)  # those that can use it through its variables
    target: Statement | None = None  # the one before which code is to go
    to_trim: str = ""  # a container of which only fixed entries are read


def locate(source: Source, frame: Frame | None) -> Statement:
    if statement := source.statement(frame):
        return statement
    raise Unproven


def _edit(action: str, first: Statement, last: Statement | None = None, code: str = "") -> Edit:
    """An edit takes whole lines, so no other statement may share them."""
    last = last or first
    before = first.siblings[: first.siblings.index(first)] if action != "add" else []
    shared = any(first.span[0] in each.span for each in before) or not _ends_line(last)
    if first.inline or shared:
        raise Unproven
    return Edit(action, first.scope.file, first.span[0], last.span[-1], code)


def _later_siblings(statement: Statement) -> list[Statement]:
    return statement.siblings[statement.siblings.index(statement) + 1 :]


def _ends_line(statement: Statement) -> bool:
    return not any(statement.span[-1] in each.span for each in _later_siblings(statement)[:1])


def _holders(source: Source, usage: Usage, made: Frame | None) -> list[Variable]:
    statement = locate(source, made)
    on_line = [s for s in statement.siblings if statement.lines.start in s.lines]
    return Aliases(source, usage).of([variable for each in on_line for variable in stores(each)])


# Letting go


def release(
    source: Source,
    usage: Usage,
    made: Frame | None,
    last_use: Frame | None,
    freed: Frame | None,
    collected: bool,
) -> Plan:
    """Drop every reference at the first point after the last use from which none is read."""
    start, last = locate(source, made), locate(source, last_use)
    variables = _holders(source, usage, made)
    if last.scope is not start.scope:  # then only an attribute can have lasted
        kept = {key(each.name) for each in variables if "." in each.name}
        paths = {path(read.node) for read in last.mentions if read.key in kept}
        start = last.scope.entry
        found = [Variable(name, start) for name in sorted(filter(None, paths))]
        variables = Aliases(source, usage).of(found)
    elif (freeing := source.statement(freed)) and freeing.scope is last.scope:
        known = (v.name in freeing.bound.binds or freeing.may_read(v.name) for v in variables)
        if not any(known):
            raise Unproven  # something else held it longest
    if not variables and not (collected and isinstance(last.node, ast.Expr)):
        raise Unproven

    plan = Plan(reading=lines_of(*(reader for each in variables for reader in each.readers)))
    places = list(_places_after(last, start))
    for variable in variables:
        _check_private(source, variable)
        later = readers(places[0].end if places else last, variable.name)
        if any(may_read_data(each, variable.name) and not source.ran(each) for each in later):
            raise Unproven  # the memory is kept for code that this run did not reach

    stored_for_nothing = [each for each in variables if _is_never_read(source, each, start)]
    plan.edits = [_edit("remove", each.bound_at) for each in stored_for_nothing]
    variables = [each for each in variables if each not in stored_for_nothing]
    for each in variables:
        if each.container and "." not in each.name and _is_read_at_fixed_places(source, each):
            plan.to_trim = each.name
            return plan
    for place in places:
        held = (v.name for v in variables if place.end in while_bound(v.bound_at.bound, v.name))
        names = list(dict.fromkeys(held))
        if (names or collected) and not any(readers(place.end, name) for name in names):
            code = [_dropping(names, place)] if names else []
            if collected:
                code += [] if "gc" in place.scope.imports else ["import gc"]
                code += ["gc.collect()"]
            plan.edits.append(_edit("add", place, code="; ".join(code)))
            plan.after, plan.holding = place, _lines_before(start, place.end)
            break
    if not plan.edits:
        raise Unproven
    return plan


def _lines_before(start: Statement, point: Statement) -> Lines:
    return lines_of(*reachable(start.successors, lambda each: each is point, exceptions=False))


def _places_after(last: Statement, start: Statement) -> Iterator[Statement]:
    """The statements, from `last` on, that run whenever `start` has and that a line can follow."""
    statement: Statement | None = last
    if last is start and start.bound is not start:  # a loop's own variable
        statement = start.bound.successors[0]
    while statement:
        for each in statement.siblings[statement.siblings.index(statement) :]:
            if isinstance(each.node, _JUMPS):
                break
            unconditional = all(
                any(block is own for own in start.branches) or block[0].parent is start
                for block in each.branches
            )
            if unconditional and _ends_line(each) and not each.inline:
                yield each
        statement = statement.parent


def _dropping(names: list[str], place: Statement) -> str:
    """`del` fails if a name is not bound, and makes a later `del` fail."""
    scope = place.scope
    for name in names:
        deleting = [
            s for s in scope.statements if isinstance(s.node, ast.Delete) and name in s.binds
        ]
        unbound = [place.end, *deleting, *([] if name in scope.parameters else [scope.entry])]
        reached = {each for point in unbound for each in while_bound(point, name)}
        if place.end in reached or not reached.isdisjoint(deleting):
            return " = ".join([*names, "None"])
    return f"del {', '.join(names)}"


def _is_never_read(source: Source, variable: Variable, start: Statement) -> bool:
    """Whether a line of its own stores it in a container or an attribute that nothing reads."""
    statement = variable.bound_at
    if statement is start or len(statement.siblings) < 2 or len(stores(statement)) != 1:
        return False
    calls = [n for part in statement.parts for n in ast.walk(part) if isinstance(n, ast.Call)]
    if any(getattr(call.func, "attr", "") not in ("append", "detach") for call in calls):
        return False
    if variable.container:
        return "." not in variable.name and not _entries_read(source, variable)
    return "." in variable.name and not any(mentioning(source, variable))


def _entries_read(source: Source, container: Variable) -> list[ast.AST]:
    """The expressions that do more with a container than append to it."""
    nodes = (read for s in mentioning(source, container) for read in s.mentions)
    parents = [parent_of(read.node) for read in nodes if read.key == container.name]
    return [each for each in parents if getattr(each, "attr", "") != "append"]


def _is_read_at_fixed_places(source: Source, container: Variable) -> bool:
    reads = _entries_read(source, container)
    fixed = (isinstance(n, ast.Subscript) and ast.unparse(n.slice) in ("0", "-0") for n in reads)
    return bool(reads) and all(fixed)  # every number in the source is 0


def _is_fresh(container: Variable) -> bool:
    """Whether the function made the container, and so holds the only reference."""
    scope = container.bound_at.scope
    values = [getattr(s.node, "value", None) for s in scope.statements if container.name in s.binds]
    borrowed = any(isinstance(value, ast.Name | ast.Attribute | ast.Subscript) for value in values)
    return container.name not in scope.parameters and not borrowed


def _check_private(source: Source, variable: Variable) -> None:
    """No code but its own scope's, in this one call, may read the variable."""
    scope, name = variable.bound_at.scope, variable.name
    if "." in name:
        elsewhere = [s for s in mentioning(source, variable) if s.scope is not scope]
        constructor = scope.name == "__init__"
        private = _is_own_attribute(source, variable) and key(name) not in scope.captured
        private &= all(each.scope.name == "__init__" and not constructor for each in elsewhere)
        if readers(scope.entry, name) and not constructor:  # a second call would need it
            private &= _runs_once(source, scope)
    else:
        private = variable.is_local and (not variable.container or _is_fresh(variable))
        if not scope.parent and scope.file in source.imported:
            others = (each.text for file, each in source.files.items() if file != scope.file)
            importing = re.compile(rf"\b{re.escape(name)}\b|import\s*\*")
            private &= source.complete and not any(map(importing.search, others))
            private &= not any(name in child.free for child in scope.children)
    if not private:
        raise Unproven


def _is_own_attribute(source: Source, variable: Variable) -> bool:
    """Whether it is `self.name` in a class whose bases have no use for the user's attributes."""
    outer = variable.bound_at.scope.parent
    if not source.complete or not outer or not isinstance(outer.node, ast.ClassDef):
        return False
    method = variable.bound_at.scope.node
    instance = [each.arg for each in vars(method)["args"].args[:1]]
    plain = all(ast.unparse(b).endswith(("Module", "Dataset", "object")) for b in outer.node.bases)
    return plain and variable.name.split(".")[:-1] == instance


def _callers(source: Source, scope: Scope) -> list[tuple[Statement, ast.AST, bool]]:
    names = (scope.name, f".{scope.name}")
    statements = (statement for each in source.scopes() for statement in each.statements)
    return [(s, r.node, r.deferred) for s in statements for r in s.mentions if r.key in names]


def _runs_once(source: Source, scope: Scope) -> bool:
    if not scope.parent:
        return True
    callers = _callers(source, scope)
    if len(callers) != 1 or callers[0][0].scope is scope:
        return False
    statement, node, deferred = callers[0]
    if deferred or getattr(parent_of(node), "func", None) is not node:
        return False
    while node is not statement.scope.node:
        if isinstance(node := parent_of(node), _LOOPS):
            return False
    return _runs_once(source, statement.scope)


def check_not_cached(source: Source, usage: Usage, calls: Stack) -> None:
    """None of the calls that made the memory may have kept it for itself."""
    for frame in calls:
        if source.statement(frame) and frame.function != "__init__":
            variables = _holders(source, usage, frame)
            if any(each.name not in each.bound_at.scope.locals for each in variables):
                raise Unproven


# Gradients and graphs


def clear_gradients(source: Source, last_use: Frame | None, freed: Frame | None) -> Plan:
    """The old `zero_grad()` stays, as the first step may need it."""
    last, clearing = locate(source, last_use), source.statement(freed)
    between = reachable(
        last.successors, lambda each: each is clearing or bool(each.reads & _BACKWARD)
    )
    others = (s for scope in source.scopes() if scope is not last.scope for s in scope.statements)
    for statement in (*between, *others):
        keys = {read.key for read in statement.mentions}
        needs = any(map(_READS_GRADIENTS.fullmatch, keys))
        needs |= statement.scope is last.scope and bool(keys & {*_BACKWARD, ".step"})
        if needs and not source.ran(statement):
            raise Unproven
    for call in filter(None, (clearing, last)):
        if call.scope is last.scope and (optimizer := _optimizer(call.node)):
            return Plan([_edit("add", last, code=f"{optimizer}.zero_grad()")], last)
    return Plan()


def _optimizer(node: ast.stmt | None) -> str | None:
    match node:
        case ast.Expr(ast.Call(ast.Attribute(owner, "zero_grad"))):
            return path(owner)
        case ast.Expr(ast.Call(ast.Attribute(owner, "step"), [])):
            return path(owner)
    return None


def without_graph(source: Source, calls: Stack) -> Plan:
    """`calls` lead to the line that builds the graph. No backward pass may be waiting for it."""
    statement = locate(source, calls[-1])
    backward = [s for scope in source.scopes() for s in scope.statements if s.reads & _BACKWARD]
    dormant = not all(map(source.ran, backward))
    for call in filter(None, map(source.statement, calls)):
        derived = stores(call)
        for variable in derived:
            for reader in variable.readers:
                if reader in backward or (backward and not source.ran(reader)):
                    raise Unproven
                derived += [each for each in stores(reader) if each not in derived]
        if dormant and not all(each.is_local for each in derived):
            raise Unproven
    if backward and statement.scope.parent:  # training that did not run may call it too
        callers = [caller for caller, _, _ in _callers(source, statement.scope)]
        if (dormant and not callers) or not all(map(source.ran, callers)):
            raise Unproven
    if statement.span != statement.lines or "torch" not in statement.scope.imports:
        return Plan()
    return Plan([_edit("wrap", statement, code="with torch.no_grad():")])


# Moving


def move(
    source: Source, first_line: Frame | None, last_line: Frame | None, use: Frame | None
) -> Plan:
    """Move some statements down their block, to just before the one that has the first use."""
    first, last = locate(source, first_line), locate(source, last_line)
    block = first.siblings
    target: Statement | None = locate(source, use)
    while target and target.siblings is not block:
        target = target.parent
    if not target or last.siblings is not block:
        raise Unproven
    moved = block[block.index(first) : block.index(last) + 1]
    skipped = range(last.span.stop, target.span.start)
    passed = [each for each in first.scope.statements if each.lines.start in skipped]
    if not moved or not passed or any(each.span != each.lines for each in moved):
        raise Unproven

    waiting = set(reachable(last.successors, lambda each: each is target)) - {target, *moved}
    for variable in (variable for each in moved for variable in stores(each)):
        if not variable.is_local or any(each.may_read(variable.name) for each in waiting):
            raise Unproven
    if _interfere(moved, passed):
        raise Unproven
    return Plan([_moved(first, last, target)], target=target)


def _interfere(moved: list[Statement], passed: list[Statement]) -> bool:
    """Whether the order of two runs of statements may matter."""
    reads, other_reads = ({name for s in part for name in s.reads} for part in (moved, passed))
    changes = altered(moved)
    if (reads | changes) & altered(passed) or other_reads & changes:
        return True
    if any(reads & mine and other_reads & theirs for mine, theirs in _SHARED_STATE):
        return True
    return "print" in reads or any(map(_SETS_STATE.fullmatch, reads | other_reads))


def _moved(first: Statement, last: Statement, target: Statement) -> Edit:
    return replace(_edit("move", first, last), before_line=_edit("move", target).first_line)


def set_aside(source: Source, usage: Usage, made: Frame | None) -> Plan:
    """Memory can wait elsewhere only if the recording shows all the code that uses it."""
    variables = _holders(source, usage, made)
    for variable in variables:
        for statement in mentioning(source, variable):
            if may_read_data(statement, variable.name) and not source.ran(statement):
                raise Unproven
    if not variables:
        raise Unproven
    return Plan()


def allocate_when_needed(
    source: Source, usage: Usage, made: Frame | None, use: Frame | None
) -> Plan:
    """Make a scratch buffer just before the line that overwrites it, and drop it after use."""
    start, target = locate(source, made), locate(source, use)
    variables = _holders(source, usage, made)
    if len({each.name for each in variables}) != 1 or target.scope is not start.scope:
        raise Unproven
    name, using = variables[0].name, variables[0].readers
    _check_private(source, variables[0])
    if target not in using:
        raise Unproven
    following = [target, *_later_siblings(target)]
    last = max(using, key=lambda each: each.span.stop)
    last = next((each for each in following if last.lines.start in each.span), start)
    inside = range(target.span.start, last.span.stop)
    later = [each for each in reachable(start.successors, lambda each: False) if each.node]
    if (
        start.binds != {name}
        or start in later
        or any(each.lines.start not in inside for each in using)
        or any(is_stored_whole(node) for each in using for node in data_mentions(each, name))
        or start.reads & altered(later)
        or isinstance(last.node, _JUMPS)
    ):
        raise Unproven
    edits = [_moved(start, start, target), _edit("add", last, code=f"del {name}")]
    return Plan(edits, after=last, target=target)
