"""What host memory was like when a process was killed."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from opscope.analysis.host.usage import KIND_NAMES, by_kind, curve, samples_of
from opscope.analysis.results import Related, related
from opscope.common.units import format_bytes
from opscope.log.notes.host import LargestArrays
from opscope.trace.model import Trace
from opscope.trace.notes import notes_of

_REMEDY = (
    "Host memory ran out. Mend any host_leak or growth that is reported; or else load less at once,"
    " use fewer DataLoader workers, or ask for more memory."
)
_NEARLY_FULL = 0.85
_KINDS_SHOWN, _LEAST_SHARE = 3, 0.05


class LastMemory(NamedTuple):
    sentences: str
    related: list[Related]
    remedy: str | None  # if the OOM killer struck, or memory was nearly full


def last_memory(trace: Trace, process: int) -> LastMemory | None:
    """How near the limit was at the process's last sample, and what its job had resident."""
    samples = samples_of(trace, process)
    if not len(samples):
        return None
    # The kill frees memory, and may come before the last sample of the cgroup.
    recent = samples.take(slice(-3, None))
    limits = [
        (int(used.max()), int(limit[-1]), words)
        for used, limit, words in (
            (recent.cgroup_used, recent.cgroup_limit, "Its cgroup had used {} of its limit of {}"),
            (recent.machine_used, recent.machine_total, "The machine had used {} of its {}"),
        )
        if used[-1] >= 0 and limit[-1] > 0
    ]
    struck = len(samples) > 1 and 0 <= recent.oom_kills[0] < recent.oom_kills[-1]
    sentences, nearly_full = [], False
    if limits:
        used, limit, words = max(limits, key=lambda row: row[0] / row[1])
        nearly_full = used >= _NEARLY_FULL * limit
        sentence = f"{words.format(format_bytes(used), format_bytes(limit))} ({used / limit:.0%})"
        sentences.append(sentence + (", and the OOM killer struck." if struck else "."))

    times, levels = curve(trace)
    kinds = by_kind(levels, int(np.searchsorted(times, samples.time_ns[-1], side="right")) - 1)
    total = sum(kinds.values())
    shown = [kind for kind in list(kinds)[:_KINDS_SHOWN] if kinds[kind] >= _LEAST_SHARE * total]
    parts = ", ".join(f"{KIND_NAMES[kind]} {format_bytes(kinds[kind])}" for kind in shown)
    who = "It and its workers" if len(trace.processes) > 1 else "It"
    sentences.append(f"{who} had {format_bytes(total)} resident: {parts}.")

    notes = notes_of(trace, LargestArrays, process) if "numpy" in shown else []
    largest = [arrays.site.location for note in notes[-1:] for arrays in note.data.arrays[:1]]
    lines = related(*(("most arrays made", frame) for frame in largest))
    return LastMemory(" ".join(sentences), lines, _REMEDY if struck or nearly_full else None)
