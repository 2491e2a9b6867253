"""Why the job died: the allocation that failed, or what was running when a signal came."""

from __future__ import annotations

from opscope.analysis import spikes
from opscope.analysis.context import Context
from opscope.analysis.postmortem.crashes import find_crashes
from opscope.analysis.postmortem.device_faults import find_device_faults
from opscope.analysis.postmortem.ooms import find_ooms
from opscope.analysis.results import Finding, one_per_cause

KINDS = ("oom", "crash")


def find(context: Context) -> list[Finding]:
    trace = context.trace
    ooms, out_of_memory = find_ooms(trace)
    for oom in ooms:
        spikes.add_to_oom(context, oom)
    found = ooms + find_crashes(trace, out_of_memory) + find_device_faults(trace, out_of_memory)
    return one_per_cause(found, lambda f: (f.kind, f.severity, f.location, f.op))


def blind_spots(context: Context) -> dict[str, str]:
    trace = context.trace
    if trace.is_recording or trace.complete:
        return {}
    return {"crash": "the file does not say how its program ended"}
