"""Put a cause into the words of a finding."""

from __future__ import annotations

from collections import Counter

from opscope.analysis.leaks.cause import Cause
from opscope.analysis.results import MAX_FINDING_BLOCKS, Finding, place, related
from opscope.common.units import counted, format_bytes
from opscope.trace.model import NEVER, Trace
from opscope.trace.sites import Frame, Site

_SHARE_SHOWN = 0.01  # of the largest line's bytes: a line with less would only mislead
_REMEDIES = {
    "cache": "give the cache a small maxsize and plain keys: it keeps its arguments, `self` too",
    "hook": "keep the handle that registering returns and call .remove() on it, or register once",
    "cycle": "break the cycle with `del` or a weakref: only the garbage collector frees it",
    "traceback": "keep str(error) or the formatted traceback: an exception holds its frames",
}


def to_finding(trace: Trace, cause: Cause) -> Finding:
    blocks, holder, store, piles = trace.blocks, cause.holder, cause.store, cause.piles
    sizes: Counter[Frame | None] = Counter()
    for pile in piles:
        sizes[trace.sites[pile.site].location] += pile.bytes
    lines = [(frame, size) for frame, size in sizes.most_common() if frame]
    allocated = [frame for frame, size in lines if size >= _SHARE_SHOWN * lines[0][1]]
    head = cause.growth.first.site if cause.growth else None
    extended = head.location if isinstance(head, Site) else None
    kept = store.frame if store else None
    location = kept or extended or next(iter(allocated), None)
    if cause.pin:
        location = cause.pin.made or location
    stores = [other for _, one in cause.holders for other in one.stores]
    retained = next((other.frame for other in stores if other.how == "retain_graph"), None)
    others = [
        *(("allocated", frame) for frame in allocated[:1]),
        ("kept", kept if cause.pin else None),
        ("graph retained", retained),
        ("graph made", None if place(extended) in map(place, allocated) else extended),
        *(("allocated", frame) for frame in allocated[1:3]),
    ]
    always = 1 if allocated and not cause.pin else 0  # a leak names its allocation, wherever it is
    others[always:] = [pair for pair in others[always:] if place(pair[1]) != place(location)]
    op = blocks.op[piles[0].rows[-1]] if piles else -1
    return Finding(
        kind=cause.kind,
        severity="warning",
        message=_message(cause),
        rank=trace.processes[cause.process].rank,
        location=place(location),
        related=related(*others),
        op=trace.strings[trace.ops.name[op]] if op >= 0 else None,
        holder=holder.path if holder else None,
        bytes=cause.bytes,
        bytes_per_step=cause.rate,
        remedy=_remedy(trace, cause),
        device=trace.strings[blocks.device[piles[0].rows[0]]] if piles else None,
        evidence=_evidence(trace, cause),
        blocks=cause.rows[:MAX_FINDING_BLOCKS].tolist(),
    )


def _message(cause: Cause) -> str:
    if pin := cause.pin:
        many = len(cause.rows) > 1
        return (
            f"{'views' if many else 'a view'} of {format_bytes(pin.viewed)}"
            f" {'each keep' if many else 'keeps'} a storage of {format_bytes(pin.storage)} alive:"
            f" {format_bytes(pin.wasted)} wasted"
        )
    if cause.growth and cause.rate < 1024:
        return f"the autograd graph grows by {counted(cause.growth.nodes_per_step, 'node')} a step"
    pile = cause.piles[0]
    each = "a step" if pile.across_steps else "in each iteration of a loop"
    what = "the autograd graph keeps" if cause.in_graph else "memory grows by"
    more = " more" if cause.in_graph else ""
    message = f"{what} {format_bytes(cause.rate)}{more} {each}, {format_bytes(cause.bytes)} in all"
    if pile.released_ns != NEVER and not (pile.across_steps or cause.in_graph):
        message += "; it is freed later, but has no use until then"
    return message


def _evidence(trace: Trace, cause: Cause) -> dict[str, object]:
    evidence: dict[str, object] = {}
    if cause.growth:
        evidence["graph_nodes_per_step"] = cause.growth.nodes_per_step
    if "accesses" not in trace.features and not (cause.in_graph or cause.pin):
        evidence["caution"] = "operators were not recorded, so it may be used later"
    return evidence


def _remedy(trace: Trace, cause: Cause) -> str:
    holder, how = cause.holder, cause.store.how if cause.store else ""
    if not holder:
        more = "; `opscope run` shows what holds it" if trace.format != "opscope" else ""
        return f"drop the reference that keeps each step's memory{more}"
    if cause.pin:
        return f"keep a copy, with {'.copy()' if holder.in_array else '.clone()'}, and not the view"
    if holder.via == "cycle" and "Backward" in holder.stem and "grad_fn" in holder.stem:
        return "use ctx.save_for_backward: an output kept on ctx forms a cycle with its own node"
    if holder.via == "cache" and "lru_cache[" not in holder.path:
        return "give the cache a small maxsize, or a key that recurs"
    if holder.via in _REMEDIES:
        return _REMEDIES[holder.via]
    if how == "create_graph":
        return "use torch.autograd.grad, or set .grad to None after each use"
    if not cause.in_graph:
        return "keep only what is read later, clear it, or bound it as with deque(maxlen=...)"
    if not any(site.node for site in trace.sites) or _is_inference(trace, cause):
        return "run this under torch.no_grad(), or keep a .detach() or .item() of the value"
    if how == "accumulate":
        return ".detach() the value that is carried to the next step, or use .item() for a number"
    return "keep a .detach() of the value, or .item() for a number; evaluate under torch.no_grad()"


def _is_inference(trace: Trace, cause: Cause) -> bool:
    """A loop between steps, whose graph no backward pass goes through."""
    if not cause.piles or cause.piles[0].across_steps:
        return False
    stacks = {trace.sites[pile.site].stack for pile in cause.piles}
    return not any(site.forward in stacks for site in trace.sites)
