"""Turn the notes of the checker and of watch into findings."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from opscope.analysis.context import Context
from opscope.analysis.results import MAX_FINDING_BLOCKS, SEVERITIES, Finding, place, related
from opscope.common.units import counted
from opscope.log.codes import Role
from opscope.log.notes.checks import (
    RULES,
    WATCH,
    Counts,
    Fault,
    NanRead,
    Place,
    Scope,
    Sent,
    Withdrawn,
)
from opscope.trace.model import NEVER, Trace
from opscope.trace.notes import Logged, notes_of
from opscope.trace.sites import Frame, Site, user_frame

KINDS = RULES | WATCH


def find(context: Context) -> list[Finding]:
    """Errors first, and among them the earliest: what comes later may only follow from it."""
    trace = context.trace
    counts = {
        (note.process, cause): count
        for note in notes_of(trace, Counts)
        for cause, count in note.data.counts
    }
    findings: dict[tuple[Any, ...], Finding] = {}
    times: Counter[tuple[Any, ...]] = Counter()
    faults = _faults(trace)
    scopes = (note.data for note in notes_of(trace, Scope))
    checked = any("nonfinite" in each.rules and not (each.ops or each.steps) for each in scopes)
    if not checked and not any(note.data.problem.startswith("nonfinite") for note in faults):
        faults += _nan_reads(trace)
    for note in faults:
        finding = _finding(trace, note)
        op = None if finding.location and KINDS[finding.kind].by_line else finding.op
        key = finding.kind, finding.location, op, str(finding.evidence.get("name"))
        first = findings.setdefault(key, finding)
        first.severity = min(first.severity, finding.severity, key=SEVERITIES.index)
        times[key] += counts.get((note.process, note.data.cause), 1)
        if (rank := trace.processes[note.process].rank) is not None:
            first.ranks = sorted({*first.ranks, rank})
            first.rank = first.ranks[0]
    for key, finding in findings.items():
        if times[key] > 1:
            finding.evidence["times"] = times[key]
    return sorted(findings.values(), key=lambda finding: SEVERITIES.index(finding.severity))


def blind_spots(context: Context) -> dict[str, str]:
    ran = {rule for note in notes_of(context.trace, Scope) for rule in note.data.rules}
    if ran:
        why = "left out by --check-rules"
    elif "check" in context.trace.features:
        why = "the checker did not start"
    else:
        why = "needs run --check"
    missing = {rule: why for rule in RULES if rule not in ran}
    if ran and any(device != "cpu" for device in context.timelines):
        missing["races between streams"] = "--check waits for each operator, which hides them"
        if "out_of_bounds" in ran:
            missing["writes past a device's blocks"] = "only CPU blocks have red zones"
    return missing


def _faults(trace: Trace) -> list[Logged[Fault]]:
    withdrawn = {(note.process, note.data.cause) for note in notes_of(trace, Withdrawn)}
    causes = {}
    for note in sorted(notes_of(trace, Fault), key=lambda note: note.time_ns):
        key = note.process, note.data.cause
        if key not in withdrawn and note.data.problem.partition(".")[0] in KINDS:
            causes[key] = note  # a later note has a better line, and keeps its turn
    sent = [note.data for note in notes_of(trace, Sent)]
    return [replace(note, data=_from_worker(note.data, sent)) for note in causes.values()]


def _from_worker(fault: Fault, sent: list[Sent]) -> Fault:
    """A NaN that arrived in a batch began where the loader's worker says."""
    layout = fault.batch.rpartition(" ")[0]
    exact = next((each for each in sent if each.batch == fault.batch), None)
    alike = (each for each in sent if each.batch.rpartition(" ")[0] == layout)
    if not fault.batch or not (origin := exact or next(alike, None)):
        return fault
    harm = fault.message.partition(",")[2]
    received = [replace(each, role="received") for each in fault.places[:1]]
    return replace(
        fault,
        problem=origin.problem,
        op=origin.op,
        message=f"{origin.origin} in a loader's worker,{harm}",
        places=[*origin.places[:1], *received, *fault.places[1:]],
        evidence=(origin.evidence if exact else fault.evidence) | {"step": fault.step},
    )


def _nan_reads(trace: Trace) -> list[Logged[Fault]]:
    """What a recording shows without the checker: the first read that stayed NaN."""
    latest = {(note.process, note.site): note for note in notes_of(trace, NanRead)}
    firsts: dict[int, Logged[Fault]] = {}
    for note in sorted(latest.values(), key=lambda note: (note.data.step, note.time_ns)):
        step, spoiled = note.data.step, note.data.spoiled
        if spoiled and note.process not in firsts:
            message = (
                f"The number that is read here became NaN after {counted(step, 'step')}, and the"
                f" model's {spoiled} hold NaN too."
            )
            places = [Place("read", trace.sites[note.site])]
            fault = Fault(0, "nonfinite.unchecked", "error", None, message, places, {}, 0)
            firsts[note.process] = Logged(fault, note.time_ns, note.process, note.site)
    return list(firsts.values())


def _finding(trace: Trace, note: Logged[Fault]) -> Finding:
    fault = note.data
    kind, _, variety = fault.problem.partition(".")
    frames = [(each.role, frame) for each in fault.places if (frame := _frame(each))]
    location = frames[0][1] if frames else None
    others = [(role, frame) for role, frame in frames if place(frame) != place(location)]
    step = {"step": fault.step} if fault.step and "made_in_step" not in fault.evidence else {}
    return Finding(
        kind=kind,
        severity="warning" if fault.severity == "warning" else "error",
        message=fault.message,
        location=place(location),
        related=related(*others),
        op=fault.op,
        remedy=KINDS[kind].remedies.get(variety, KINDS[kind].remedy),
        evidence=_plain(fault.evidence | step),
        blocks=_blocks(trace, note),
    )


def _blocks(trace: Trace, note: Logged[Fault]) -> list[int]:
    """The block that the note names, or else what its operator last wrote at one of its places."""
    blocks, ops, accesses, places = trace.blocks, trace.ops, trace.accesses, note.data.places
    if serial := next((each.serial for each in places if 0 < each.serial < NEVER), None):
        return np.flatnonzero((blocks.serial == serial) & (blocks.process == note.process)).tolist()
    sites = [each.site for each in places if isinstance(each.site, Site) and each.site.stack]
    if not sites:
        return []
    rows = np.flatnonzero(ops.site == trace.sites.find(sites[0]))
    rows = rows[(ops.process[rows] == note.process) & (ops.begin_ns[rows] <= note.time_ns)]
    # None has the name, for an operator inside another.
    named = rows[ops.name[rows] == trace.strings.find(note.data.op or "")]
    if not len(rows):
        return []
    op = (named if len(named) else rows)[-1]
    own = accesses.take(slice(*np.searchsorted(accesses.op, np.array([op, op + 1], np.int32))))
    written = (own.block >= 0) & (own.role != Role.READ) & (own.role != Role.VIEW)
    return np.unique(own.block[written])[:MAX_FINDING_BLOCKS].tolist()


def _frame(where: Place) -> Frame | None:
    if where.file:
        return Frame(where.file, where.line) if 0 <= where.line < 2**31 else None
    if not isinstance(site := where.site, Site):
        return None
    return (user_frame(site.stack) if where.inside else None) or site.location


def _plain(value: Any, depth: int = 0) -> Any:
    """Evidence has no declared type, and must stay printable if it was damaged."""
    if isinstance(value, dict) and depth < 4:
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list) and depth < 4:
        return [_plain(item, depth + 1) for item in value]
    plain = isinstance(value, (str, float)) or (isinstance(value, int) and abs(value) < 2**63)
    return value if plain else None
