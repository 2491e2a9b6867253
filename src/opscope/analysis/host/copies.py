"""Forked workers that copy a large Python container, just by reading it."""

from __future__ import annotations

from collections import defaultdict

from opscope.analysis.host.findings import DEVICE
from opscope.analysis.results import Finding, Place, Related
from opscope.common.units import format_bytes
from opscope.log.notes.host import Copied
from opscope.trace.model import Trace
from opscope.trace.notes import notes_of

_LEAST_SHARE = 0.25  # of a container's pages. Fewer may be copied for the objects beside its items.
_REMEDY = (
    "keep the data in a NumPy array, a tensor or an Arrow table, whose items are not Python"
    " objects: reading an object writes to its reference count, which copies its page"
)


def find_copies(trace: Trace, least_bytes: int) -> list[Finding]:
    latest: dict[str, dict[int, Copied]] = defaultdict(dict)  # by path and process
    for note in notes_of(trace, Copied):
        latest[note.data.path][note.process] = note.data
    findings = []
    for by_process in latest.values():
        sizes = {number: _copied(trace, number, note) for number, note in by_process.items()}
        most = max(sizes, key=sizes.__getitem__)
        if sizes[most] >= least_bytes:
            findings.append(_finding(trace, most, by_process[most], sizes))
    return findings


def _copied(trace: Trace, process: int, note: Copied) -> int:
    samples = trace.host_memory
    private = int(samples.private[samples.process == process].max(initial=0))
    share = private / max(note.bytes, 1) if note.private_share is None else note.private_share
    return min(int(min(share, 1) * note.bytes), private) if share >= _LEAST_SHARE else 0


def _finding(trace: Trace, most: int, note: Copied, sizes: dict[int, int]) -> Finding:
    # Each epoch may have workers of its own.
    process = trace.processes[most]
    middle = (process.begin_ns + process.end_ns) // 2
    together = [
        n for n in sizes if trace.processes[n].begin_ns <= middle <= trace.processes[n].end_ns
    ]
    samples = trace.host_memory
    batches = int(samples.steps[samples.process == most].max(initial=0))
    workers = f"each of {len(together)} forked workers" if len(together) > 1 else "a forked worker"
    return Finding(
        kind="host_leak",
        severity="warning",
        message=f"{workers} copies these {note.items:,} Python objects by reading them:"
        f" {format_bytes(sizes[most])} so far, of {format_bytes(note.bytes)}",
        rank=process.rank,
        location=Place(note.stores[0].file, note.stores[0].line) if note.stores else None,
        related=[Related("filled", line.file, line.line) for line in note.stores[1:3]],
        holder=note.path,
        bytes=max(sum(sizes[number] for number in together), sizes[most]),
        bytes_per_step=sizes[most] // batches if batches else 0,
        remedy=_REMEDY,
        device=DEVICE,
    )
