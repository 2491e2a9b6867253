"""Processes that ended without warning, and what each of their threads was doing."""

from __future__ import annotations

import re

import numpy as np

from opscope.analysis.host.killed import last_memory
from opscope.analysis.postmortem.endings import add_live, raised, signal_name
from opscope.analysis.results import Finding, place, related
from opscope.common.units import format_bytes
from opscope.log.notes.process import Ended
from opscope.log.notes.program import Exec
from opscope.trace.model import NEVER, Trace
from opscope.trace.notes import notes_of
from opscope.trace.table import Column

_MAX_THREADS = 16
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT")
_NO_CRASH = ("SIGINT", "SIGPIPE")  # Ctrl-C, and output that nobody is reading
_WORKER_FILES = ("multiprocessing/process.py", "/loky/")
# How a parent's exception tells of a dead child: DataLoader, subprocess, spawn and the executors.
_TELLS_OF_DEATH = re.compile(r"(?:killed by|with|died with <) ?signal|unexpectedly|abruptly", re.I)
_DESCRIPTIONS = {
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Aborted": "SIGABRT",
    "Killed": "SIGKILL",
}


def find_crashes(trace: Trace, out_of_memory: set[int]) -> list[Finding]:
    """`out_of_memory` has the processes that a failed allocation ended."""
    if not trace.is_recording:
        return []
    in_flight = np.flatnonzero(trace.ops.end_ns == NEVER)
    busy = set(trace.ops.process[in_flight].tolist())
    # A recorded parent saw its child end, and knows whether it had stopped it.
    stopped = {n.process: n.data.stopped for n in notes_of(trace, Ended)}
    replaced = {note.process for note in notes_of(trace, Exec)}
    # After a failed exec, or a recording of the program's own, a process has several logs.
    latest = {
        (process.host, process.pid, process.parent_pid): process
        for process in sorted(trace.processes, key=lambda process: process.begin_ns)
    }
    findings = []
    for number, process in enumerate(trace.processes):
        went_on = latest[process.host, process.pid, process.parent_pid] is not process
        if number in replaced or (went_on and process.state == "finished"):
            continue
        status = process.exit_status
        name = signal_name(-status) if status and status < 0 else None
        abrupt = name or (process.state == "died" and status != 0)
        if not abrupt or name in _NO_CRASH or number in out_of_memory:
            continue
        if name not in _FAULTS and stopped.get(number) and raised(trace, number):
            continue  # its exception ended it, and its launcher only hurried it along
        if name not in _FAULTS and _is_worker(trace, number):
            if number in stopped:
                blamed = not stopped[number]
            else:
                blamed, name = _blamed_by_parent(trace, number, busy)
            if not blamed:
                continue
        own = in_flight[trace.ops.process[in_flight] == number]
        findings.append(_crash(trace, number, name, own))
    return findings


def _parent(trace: Trace, number: int) -> int | None:
    child = trace.processes[number]
    pids = [(process.host, process.pid) for process in trace.processes]
    key = child.host, child.parent_pid
    return pids.index(key) if key in pids else None


def _is_worker(trace: Trace, number: int) -> bool:
    """A process that its parent may terminate in the ordinary course of things. A rank is not."""
    process, parent = trace.processes[number], _parent(trace, number)
    if parent is not None:
        return process.rank == trace.processes[parent].rank
    if process.rank is not None:
        return False
    sites = [table.site[table.process == number][-1:] for table in (trace.ops, trace.blocks)]
    files = [frame.file for site in np.concatenate(sites) for frame in trace.sites[site].stack]
    return any(part in file.replace("\\", "/") for file in files for part in _WORKER_FILES)


def _blamed_by_parent(trace: Trace, number: int, busy: set[int]) -> tuple[bool, str | None]:
    """Whether a worker's death surprised its parent, and the signal if the parent names it."""
    processes, parent = trace.processes, _parent(trace, number)
    process = processes[number]
    dead = [
        row
        for row, other in enumerate(processes)
        if (other.host, other.parent_pid, other.state) == (process.host, process.parent_pid, "died")
    ]
    if parent is None:  # it used no tensors. A pool is stopped all at once, and between operators.
        return dead == [number] and number in busy and process.exit_status is None, None
    error = raised(trace, parent)
    if not error or not _TELLS_OF_DEATH.search(error.message):
        return False, None
    pids = set(map(int, re.findall(r"\b\d{1,9}\b", error.message)))
    named = [row for row in dead if processes[row].pid in pids]
    unstopped = [row for row in dead if processes[row].exit_status is None]
    suspects = named or [row for row in unstopped if row in busy] or unstopped
    found = re.search(r"SIG[A-Z]+|" + "|".join(_DESCRIPTIONS), error.message)
    return number in suspects[:1], _DESCRIPTIONS.get(found[0], found[0]) if found else None


def _crash(trace: Trace, number: int, name: str | None, in_flight: Column) -> Finding:
    ops, process = trace.ops, trace.processes[number]
    finding = Finding(kind="crash", severity="error", message="", rank=process.rank)
    in_flight = in_flight[np.argsort(-ops.begin_ns[in_flight])]
    last = _last_of_each_thread(trace, number, in_flight)
    if len(last):
        site = trace.sites[ops.site[last[0]]]
        finding.location, finding.op = place(site.location), trace.strings[ops.name[last[0]]]
        finding.related = related(("inside", site.library_location))
        when = f" {_doing(trace, last[0])}"
    else:
        own = np.flatnonzero(trace.blocks.process == number)
        newest = own[trace.blocks.alloc_ns[own].argmax()] if len(own) else None
        site = trace.sites[0 if newest is None else trace.blocks.site[newest]]
        finding.location = place(site.location)
        when = " after this line's allocation" if site.location else ""
    if len(last) > 1:
        labels = [f"thread {ops.thread[op]} {_doing(trace, op)}" for op in last]
        lines = [trace.sites[ops.site[op]].location for op in last]
        finding.related += related(*zip(labels[1:], lines[1:], strict=True))
        finding.evidence = {"threads": labels}
    finding.bytes = add_live(finding, trace, number, process.end_ns).size

    who = f"Process {process.pid}" if len(trace.processes) > 1 else "The process"
    if name:
        how = f"was killed by {name}"
    else:
        status = process.exit_status
        how = f"exited abruptly with status {status}" if status else "died (its signal is unknown)"
    if process.state == "finished":
        when = " while Python was shutting down"
    finding.message = f"{who} {how}{when}, with {format_bytes(finding.bytes)} of tensors live."
    finding.remedy = _remedy(name, bool(len(in_flight)))
    if name in ("SIGKILL", None) and (memory := last_memory(trace, number)):
        finding.message += f" {memory.sentences}"
        finding.related += memory.related
        finding.remedy = memory.remedy or finding.remedy
    return finding


def _last_of_each_thread(trace: Trace, number: int, in_flight: Column) -> Column:
    """The operators in flight, then the last of each other thread. Each lot is latest first."""
    ops = trace.ops
    own = ops.process == number
    ends_run = own & np.append((ops.thread[1:] != ops.thread[:-1]) | ~own[1:], True)[: len(ops)]
    rows = np.flatnonzero(ends_run)[::-1]
    rows = rows[np.unique(ops.thread[rows], return_index=True)[1]]
    rows = rows[~np.isin(ops.thread[rows], ops.thread[in_flight])]
    return np.concatenate([in_flight, rows[np.argsort(-ops.end_ns[rows])]])[:_MAX_THREADS]


def _doing(trace: Trace, op: int) -> str:
    name, node = trace.strings[trace.ops.name[op]], trace.sites[trace.ops.site[op]].node
    backward = f" (backward, {node})" if node else ""
    return f"{'in' if trace.ops.end_ns[op] == NEVER else 'after'} {name}{backward}"


def _remedy(name: str | None, in_operator: bool) -> str:
    if name == "SIGKILL" or name is None:
        return (
            "If nobody killed it, the kernel's OOM killer or a container's memory limit may have:"
            " look in `dmesg` or the scheduler's log."
        )
    if name not in _FAULTS:
        return "The signal came from outside: look for a time limit, a preemption or a `kill`."
    if name == "SIGBUS":
        return "Check that /dev/shm and any mapped file had room, then run again with --check."
    if in_operator:
        return "Run again with --check, which finds operators that write out of bounds."
    return "No operator was running: `python -X faulthandler` shows the line that was."
