"""Turn the notes of the checker and of watch into findings."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from opscope.analysis.results import MAX_FINDING_BLOCKS, SEVERITIES, Finding, place, related
from opscope.analysis.study import Study
from opscope.log.codes import Role
from opscope.log.settings import CHECK_RULES
from opscope.trace.model import NEVER, Note, Trace
from opscope.trace.sites import Frame, Site, user_frame

KINDS = (*CHECK_RULES, "watch_changed")
_BY_LINE = ("saved_tensor_modified", "uninitialized_read", "nonfinite")
# By a note's problem, or else by its kind.
_REMEDIES = {
    "undeclared_write": "Work on a clone, or declare the write: `Tensor(a!)` or `mutates_args`.",
    "undeclared_alias": "Return a clone, or declare the alias in the schema with `Tensor(a)`.",
    "undeclared_alias.older": "Allocate the result in each call, or take the buffer as `out`.",
    "overlap": "Clone the source first, or write the result to separate memory.",
    "overlap.outputs": "Give each output memory of its own: check the offsets that cut them.",
    "overlap.expanded": "Give each element its own memory first, with `clone()` or `repeat()`.",
    "overlap.same": "Start from a `clone()`: `detach()` and `.data` share their memory.",
    "saved_tensor_modified": "Change a copy, or change the tensor only after `backward()`.",
    "out_of_bounds": "Check the kernel's last tile, its element size and its index arithmetic.",
    "out_of_bounds.view": "Make the kernel honour the view's size and strides, or pass it a copy.",
    "uninitialized_read": "Initialize the tensor before it is used, or allocate it with `zeros`.",
    "uninitialized_read.partly": "Write every element, or read only the part that was written.",
    "nonfinite": "Keep the operator's inputs in its domain: clamp, mask or use a wider type.",
    "nonfinite.backward": "Keep the input off the singular point beforehand, as in"
    " `sqrt(x + eps)`: masking the result does not protect the gradient.",
    "nonfinite.diverged": "Its inputs were already huge, so look earlier: if training diverged,"
    " lower the learning rate or clip the gradients.",
    "watch_changed": "If the change is not meant, look for a stray pointer or shared memory there.",
    "watch_changed.declared": "If the change is not meant, give that operator a copy.",
}


def find(study: Study) -> list[Finding]:
    """Errors first, and among them the earliest: what comes later may only follow from it."""
    trace = study.trace
    causes: dict[tuple[int, int], Note] = {}
    for note in sorted(trace.notes, key=lambda note: note.time_ns):
        if note.kind == "check" and isinstance(cause := note.data.get("cause"), int):
            causes[note.process, cause] = note  # a later note has a better line, and keeps its turn
    counts = _counts(trace)
    findings: dict[tuple[Any, ...], Finding] = {}
    times: Counter[tuple[Any, ...]] = Counter()
    for (process, cause), note in causes.items():
        if finding := _finding(trace, note):
            # A line is one cause for the rules that follow data, whichever operator met the data.
            op = None if finding.location and finding.kind in _BY_LINE else finding.op
            key = finding.kind, finding.location, op, str(finding.evidence.get("name"))
            first = findings.setdefault(key, finding)
            first.severity = min(first.severity, finding.severity, key=SEVERITIES.index)
            times[key] += counts.get((process, cause), 1)
            if (rank := trace.processes[process].rank) is not None:
                first.ranks = sorted({*first.ranks, rank})
                first.rank = first.ranks[0]
    for key, finding in findings.items():
        if times[key] > 1:
            finding.evidence["times"] = times[key]
    return sorted(findings.values(), key=lambda finding: SEVERITIES.index(finding.severity))


def blind_spots(study: Study) -> dict[str, str]:
    scopes = [note.data.get("rules") for note in study.trace.notes if note.kind == "check_scope"]
    ran = [rule for rules in scopes if isinstance(rules, list) for rule in rules]
    if ran:
        why = "left out by --check-rules"
    else:
        why = (
            "the checker did not start" if "check" in study.trace.features else "needs run --check"
        )
    return {rule: why for rule in CHECK_RULES if rule not in ran}


def _counts(trace: Trace) -> dict[tuple[int, int], int]:
    return {
        (note.process, row[0]): row[1]
        for note in trace.notes
        if note.kind == "check_counts"
        for row in _typed(note.data.get("counts"), list)
        if isinstance(row, list) and len(row) == 2 and all(isinstance(n, int) for n in row)
    }


def _finding(trace: Trace, note: Note) -> Finding | None:
    data = note.data
    problem = _typed(data.get("problem"), str)
    kind = problem.partition(".")[0]
    if kind not in KINDS:
        return None
    entries = [_typed(entry, dict) for entry in _typed(data.get("places"), list)]
    frames = [
        (_typed(entry.get("role"), str), frame) for entry in entries if (frame := _frame(entry))
    ]
    location = frames[0][1] if frames else None
    others = [(role, frame) for role, frame in frames if place(frame) != place(location)]
    evidence = _plain(_typed(data.get("evidence"), dict))
    if isinstance(step := data.get("step"), int) and step and "made_in_step" not in evidence:
        evidence["step"] = _plain(step)
    return Finding(
        kind=kind,
        severity="warning" if data.get("severity") == "warning" else "error",
        message=_typed(data.get("message"), str) or f"The check for {kind} failed.",
        location=place(location),
        related=related(*others),
        op=_typed(data.get("op"), str) or None,
        remedy=_REMEDIES.get(problem, _REMEDIES[kind]),
        evidence=evidence,
        blocks=_blocks(trace, note, entries),
    )


def _blocks(trace: Trace, note: Note, entries: list[dict[str, Any]]) -> list[int]:
    """The block that the note names, or else what its operator last wrote at one of its places."""
    blocks, ops, accesses = trace.blocks, trace.ops, trace.accesses
    serials = (_typed(entry.get("serial"), int) for entry in entries)
    if serial := next((serial for serial in serials if 0 < serial < NEVER), None):
        return np.flatnonzero((blocks.serial == serial) & (blocks.process == note.process)).tolist()
    sites = [trace.sites.find(e["site"]) for e in entries if isinstance(e.get("site"), Site)]
    name = trace.strings.find(_typed(note.data.get("op"), str))
    rows = np.flatnonzero(ops.site == sites[0] if sites else [])
    rows = rows[(ops.process[rows] == note.process) & (ops.begin_ns[rows] <= note.time_ns)]
    named = rows[ops.name[rows] == name]  # none, for an operator inside another
    if not len(rows):
        return []
    op = (named if len(named) else rows)[-1]
    own = accesses.take(slice(*np.searchsorted(accesses.op, np.array([op, op + 1], np.int32))))
    written = (own.block >= 0) & (own.role != Role.READ) & (own.role != Role.VIEW)
    return np.unique(own.block[written])[:MAX_FINDING_BLOCKS].tolist()


def _frame(entry: dict[str, Any]) -> Frame | None:
    if isinstance(site := entry.get("site"), Site):
        return (user_frame(site.stack) if entry.get("inside") else None) or site.location
    file, line = entry.get("file"), entry.get("line")
    usable = isinstance(file, str) and isinstance(line, int) and 0 <= line < 2**31
    return Frame(entry["file"], entry["line"]) if usable else None


def _typed(value: Any, expected: type) -> Any:
    """A damaged note loses the field, and keeps the rest."""
    return value if isinstance(value, expected) else expected()


def _plain(value: Any, depth: int = 0) -> Any:
    if isinstance(value, dict) and depth < 4:
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list) and depth < 4:
        return [_plain(item, depth + 1) for item in value]
    plain = isinstance(value, (str, float)) or (isinstance(value, int) and abs(value) < 2**63)
    return value if plain else None
