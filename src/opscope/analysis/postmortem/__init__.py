"""Why the job died: the allocation that failed, or what was running when a signal came."""

from __future__ import annotations

from opscope.analysis import spikes
from opscope.analysis.postmortem.crashes import find_crashes
from opscope.analysis.postmortem.device_faults import find_device_faults
from opscope.analysis.postmortem.ooms import find_ooms
from opscope.analysis.results import Finding, fold
from opscope.analysis.study import Study

KINDS = ("oom", "crash")


def find(study: Study) -> list[Finding]:
    ooms, starved = find_ooms(study.trace)
    for oom in ooms:
        spikes.add_to_oom(study, oom)
    found = ooms + find_crashes(study.trace, starved) + find_device_faults(study.trace, starved)
    return fold(found, lambda f: (f.kind, f.severity, f.location, f.op))


def blind_spots(study: Study) -> dict[str, str]:
    trace = study.trace
    if "endings" in trace.features or trace.complete:
        return {}
    return {"crash": "the file does not say how its program ended"}
