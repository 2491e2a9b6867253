"""Edits that allocate memory later, or keep it elsewhere between its uses."""

from __future__ import annotations

import re

from msgspec.structs import replace

from opscope.analysis.results import Edit
from opscope.analysis.waste.edits.ownership import check_private, holding_variables
from opscope.analysis.waste.edits.plans import (
    JUMPS,
    Plan,
    edit_of,
    later_siblings,
    locate,
)
from opscope.analysis.waste.flow import Statement, reachable
from opscope.analysis.waste.source import Source
from opscope.analysis.waste.variables import (
    Unproven,
    Usage,
    altered,
    data_mentions,
    is_stored_whole,
    may_read_data,
    mentioning,
    stores,
)
from opscope.trace.sites import Frame

_SETS_STATE = re.compile(r"\.(set_\w+|\w*seed\w*)")  # as `torch.manual_seed` does
_SHARED_STATE = (
    ({"random", ".random"}, {"random", ".random"}),  # Python's and NumPy's generators
    ({"open", ".load"}, {"open", ".save", ".dump"}),  # files
)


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
    return replace(edit_of("move", first, last), before_line=edit_of("move", target).first_line)


def check_all_uses_ran(source: Source, usage: Usage, made: Frame | None) -> None:
    """Memory can wait elsewhere only if the recording shows all the code that uses it."""
    variables = holding_variables(source, usage, made)
    for variable in variables:
        for statement in mentioning(source, variable):
            if may_read_data(statement, variable.name) and not source.ran(statement):
                raise Unproven
    if not variables:
        raise Unproven


def allocate_when_needed(
    source: Source, usage: Usage, made: Frame | None, use: Frame | None
) -> Plan:
    """Make a scratch buffer just before the line that overwrites it, and drop it after use."""
    start, target = locate(source, made), locate(source, use)
    variables = holding_variables(source, usage, made)
    if len({each.name for each in variables}) != 1 or target.scope is not start.scope:
        raise Unproven
    name, using = variables[0].name, variables[0].readers
    check_private(source, variables[0])
    if target not in using:
        raise Unproven
    following = [target, *later_siblings(target)]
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
        or isinstance(last.node, JUMPS)
    ):
        raise Unproven
    edits = [_moved(start, start, target), edit_of("add", last, code=f"del {name}")]
    return Plan(edits, after=last, target=target)
