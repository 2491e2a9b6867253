"""Put a cause of host growth into the words of a finding."""

from __future__ import annotations

from opscope.analysis import remedies
from opscope.analysis.host.causes import Cause
from opscope.analysis.host.usage import KIND_NAMES, headroom
from opscope.analysis.host.verdicts import Verdict
from opscope.analysis.results import ExplainedGrowth, Finding, place, related
from opscope.common.units import format_bytes
from opscope.log.notes.host import Line, Use
from opscope.trace.model import Trace
from opscope.trace.sites import Frame

DEVICE = "host"
_REMEDIES = {
    "iterator": "this iterator keeps every item that passes through it, as itertools.cycle and tee"
    " do: loop over the source again instead, as in `while True: yield from loader`",
    "cache": remedies.BOUND_CACHE,
    "chain": "drop each object's link to the one before it: the newest keeps them all",
    "hook": remedies.REMOVE_HOOK,
    "cycle": remedies.BREAK_CYCLE,
}
_PLAN_CACHES = (
    "pad inputs to a few shapes, or limit the plans that are kept, as with"
    " ONEDNN_PRIMITIVE_CACHE_CAPACITY or TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT;"
    " and stop any profiler that is running"
)


def to_finding(trace: Trace, cause: Cause, verdict: Verdict) -> Finding:
    is_leak = verdict is Verdict.LEAK
    location = _location(cause)
    reads = [] if cause.is_cache else cause.reads
    others = [
        ("grows", _frame(cause.added)),
        *(("allocated" if cause.holder else "also grows", frame) for frame in cause.allocated),
        *(("read", _frame(use)) for use in reads[-1:]),
    ]
    last_step = _step_at_limit(trace, cause)
    message = _message(cause)
    if last_step is not None:
        message += f"; at this rate memory runs out at about step {last_step:,}"
    return Finding(
        kind="host_leak" if is_leak else "growth",
        severity="warning" if is_leak else "advice",
        message=message,
        rank=trace.processes[cause.process].rank,
        location=place(location),
        related=related(*(pair for pair in others if place(pair[1]) != place(location))),
        holder=cause.holder.path if cause.holder else cause.name or None,
        bytes=cause.bytes,
        bytes_per_step=_bytes_per_step(cause),
        remedy=_remedy(cause),
        device=DEVICE,
    )


def to_explained(trace: Trace, cause: Cause, verdict: Verdict) -> ExplainedGrowth:
    return ExplainedGrowth(
        reason=verdict.value,
        location=place(_location(cause)),
        holder=cause.holder.path if cause.holder else None,
        bytes=cause.bytes,
        bytes_per_step=_bytes_per_step(cause),
        device=DEVICE,
        rank=trace.processes[cause.process].rank,
    )


def _frame(line: Line | Use | None) -> Frame | None:
    return Frame(line.file, line.line) if line else None


def _location(cause: Cause) -> Frame | None:
    """An iterator or a cache is fixed where it is made."""
    holder = cause.holder
    if holder and holder.via == "iterator":
        made = [use for use in holder.uses if use.how == "assign"]
        return _frame(made[0] if made else cause.added)
    if holder and holder.via == "cache" and holder.stores:
        return _frame(holder.stores[0])
    return _frame(cause.added)


def _bytes_per_step(cause: Cause) -> int:
    """Where no steps are known, an item of the holder is taken for one."""
    return int(cause.rate) if cause.trend.unit else cause.item_bytes


def _message(cause: Cause) -> str:
    unit, rate = cause.trend.unit, _bytes_per_step(cause)
    whose = "a DataLoader worker's" if unit == "batch" else "host"
    what = "native memory" if cause.kind == "native" else KIND_NAMES[cause.kind]
    each = f"by {format_bytes(rate)} {f'a {unit}' if unit else 'an item'}" if rate else "steadily"
    message = f"{whose} memory grows {each}, {format_bytes(cause.bytes)} in all, in {what}"
    if not (cause.holder or cause.added):
        return message.rpartition(", in ")[0]
    if cause.kind == "native" and not cause.name:
        return f"{message} {'inside operators' if cause.ran_operators else 'that no object holds'}"
    if cause.is_cache:
        return f"{message} in a cache that keeps getting new keys"
    return message


def _step_at_limit(trace: Trace, cause: Cause) -> int | None:
    trend, left = cause.trend, headroom(trace, cause.process)
    rate = trend.rate((trend.begin + trend.end) / 2)
    if trend.samples.cgroup_limit[-1] >= 0:  # the other ranks in it grow too
        rate = max(rate, trend.cgroup_rate())
    alive = trace.processes[cause.process].state != "died"
    if left is None or rate <= 0 or trend.unit != "step" or not alive:
        return None
    return int(float(f"{trend.end + left / rate:.3g}"))


def _remedy(cause: Cause) -> str:
    holder = cause.holder
    if cause.ran_operators:
        return _PLAN_CACHES
    if holder and holder.via in _REMEDIES and not cause.reads:
        return _REMEDIES[holder.via]
    if cause.is_cache:
        return "bound the cache, as functools.lru_cache(maxsize=...) does, or use a key that recurs"
    if cause.reads:
        return "if it will not fit, reduce each item before keeping it, or write it out in parts"
    if holder and holder.path.endswith("Gcf.figs"):
        return "call plt.close(figure) once it is saved: pyplot keeps every figure until then"
    if holder and holder.heavy_field and any(use.how == "add" for use in holder.uses):
        return f"leave out `{holder.heavy_field}`, which holds the memory and is never read"
    if holder and not any(use.how == "add" for use in holder.uses):
        return "close, remove or reset what this line leaves there, once it has been used"
    if holder or cause.name:
        return remedies.KEEP_LESS
    if cause.added and cause.kind != "native":
        return "find what keeps the objects that this line makes, and let go of them"
    if not cause.added:
        return "its line could not be traced: run again without --check, a debugger or coverage"
    return "free or close what this line allocates; if a library does, look for its release call"
