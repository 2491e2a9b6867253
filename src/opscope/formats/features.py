"""Say what a profiler's file turned out to hold, since the file does not list it."""

from __future__ import annotations

from opscope.trace.model import Trace


def features_of(trace: Trace) -> set[str]:
    held = {
        "operators": len(trace.ops),
        "kernels": len(trace.kernels),
        "allocations": len(trace.blocks),
        "stacks": any(site.stack for site in trace.sites),
    }
    return {name for name, there in held.items() if there}
