"""The passes that make findings, in order, and what they declare.

Each has `KINDS`, `find(context)` for its findings, worst first, and `blind_spots(context)` for the
kinds that it cannot look for, each with the reason. One that can be tuned has `Thresholds`.
"""

from msgspec.structs import fields

from opscope.analysis import (
    checks,
    fragmentation,
    host,
    leaks,
    postmortem,
    recompiles,
    spikes,
    waste,
    what_if,
    workspaces,
)
from opscope.analysis.divergence import replicas
from opscope.analysis.ranks import hangs

# With the worst severity that each gives.
PASSES = {
    postmortem: "error",
    checks: "error",
    leaks: "warning",
    host: "warning",
    recompiles: "warning",
    spikes: "advice",
    waste: "advice",
    fragmentation: "advice",
    workspaces: "advice",
}

KINDS = {kind: worst for each, worst in PASSES.items() for kind in each.KINDS}
KINDS |= dict.fromkeys((*hangs.KINDS, *replicas.KINDS), "error")  # found only once all ranks are in
DECLARED = tuple(each.Thresholds for each in (*PASSES, what_if) if hasattr(each, "Thresholds"))
THRESHOLDS = {field.name: field for declared in DECLARED for field in fields(declared)}
