"""Edits that let go of memory: a `del`, or the removal of a line that stores it for nothing."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from opscope.analysis.waste.edits.ownership import check_private, holding_variables
from opscope.analysis.waste.edits.plans import (
    JUMPS,
    Plan,
    edit_of,
    ends_line,
    locate,
)
from opscope.analysis.waste.flow import Statement, reachable, readers, while_bound
from opscope.analysis.waste.sites import Lines
from opscope.analysis.waste.source import Source
from opscope.analysis.waste.syntax import key, parent_of, path
from opscope.analysis.waste.variables import (
    Aliases,
    Unproven,
    Usage,
    Variable,
    lines_of,
    may_read_data,
    mentioning,
    stores,
)
from opscope.trace.sites import Frame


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
    variables = holding_variables(source, usage, made)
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
        check_private(source, variable)
        later = readers(places[0].end if places else last, variable.name)
        if any(may_read_data(each, variable.name) and not source.ran(each) for each in later):
            raise Unproven  # the memory is kept for code that this run did not reach

    stored_for_nothing = [each for each in variables if _is_never_read(source, each, start)]
    plan.edits = [edit_of("remove", each.bound_at) for each in stored_for_nothing]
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
            plan.edits.append(edit_of("add", place, code="; ".join(code)))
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
            if isinstance(each.node, JUMPS):
                break
            unconditional = all(
                any(block is own for own in start.branches) or block[0].parent is start
                for block in each.branches
            )
            if unconditional and ends_line(each) and not each.inline:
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
