"""Put the verdicts of one process into words, each finding with the change that ends its growth."""

from __future__ import annotations

from collections import Counter

from opscope.analysis import remedies
from opscope.analysis.host.usage import headroom
from opscope.analysis.leaks.causes import BOUNDED, OPTIMIZER, Cause
from opscope.analysis.leaks.history import History
from opscope.analysis.leaks.holders import container, store_frame
from opscope.analysis.leaks.verdicts import device_of, lasts, timeline_of
from opscope.analysis.results import MAX_FINDING_BLOCKS, ExplainedGrowth, Finding, place, related
from opscope.analysis.timeline import replay_rows
from opscope.common.units import counted, format_bytes
from opscope.trace.lookup import op_name, runs_backward
from opscope.trace.model import NEVER, Trace
from opscope.trace.sites import Frame, Site

_SHARE_SHOWN = 0.01  # of the largest line's bytes: a line with less would only mislead
_BY_WAY_HELD = {
    "cache": "give the cache a small maxsize and plain keys: it keeps its arguments, `self` too",
    "hook": remedies.REMOVE_HOOK,
    "cycle": remedies.BREAK_CYCLE,
    "traceback": "keep str(error) or the formatted traceback: an exception holds its frames",
    "task": "cancel the task once it is no longer needed: while it waits, it holds its variables",
    "thread": "let each thread end once it is no longer needed: until then it holds its variables",
    "pack_hook": "return tensor.detach() from the pack hook: an output that it returns as it is"
    " forms a cycle with its own node, which only backward through that node can break",
    "uncoalesced": "call .coalesce() on the sum: adding sparse tensors keeps the rows of both",
}
_METRIC = "torchmetrics.metric.Metric"
_TRAINER_OUTPUTS = "transformers.trainer_pt_utils.EvalLoopContainer"
_FINALIZER = "weakref.finalize"
_RESET = "call the metric's reset() after compute(), as at the end of each epoch"


def explained(history: History, cause: Cause, reason: str) -> ExplainedGrowth:
    trace = history.trace
    return ExplainedGrowth(
        reason=reason,
        location=place(store_frame(cause.store) or next(iter(_allocations(trace, cause)), None)),
        holder=cause.holder.path if cause.holder else None,
        bytes=cause.bytes,
        bytes_per_step=cause.rate,
        device=device_of(trace, cause),
        rank=trace.processes[cause.process].rank,
    )


def to_finding(history: History, cause: Cause, reported: list[Cause]) -> Finding:
    """`reported` are all the causes of this process that get a finding."""
    trace, holder = history.trace, cause.holder
    allocated = _allocations(trace, cause)
    head = cause.graph.first.site if cause.graph else None
    extended = head.location if isinstance(head, Site) else None
    kept = store_frame(cause.store)
    location = kept or extended or next(iter(allocated), None)
    if cause.pinned:
        location = cause.pinned.made or location
    stores = [store for _, one in cause.holders for store in one.stores]
    retained = next((store for store in stores if store.how == "retain_graph"), None)
    others = [
        *(("allocated", frame) for frame in allocated[:1]),
        ("read", cause.purpose.reader.frame if cause.purpose else None),
        ("kept", kept if cause.pinned else None),
        ("graph retained", store_frame(retained)),
        ("graph made", None if place(extended) in map(place, allocated) else extended),
        *(("allocated", frame) for frame in allocated[1 : 1 if cause.purpose else 3]),
    ]
    always = 1 if allocated and not cause.pinned else 0  # its allocation is named wherever it is
    others[always:] = [pair for pair in others[always:] if place(pair[1]) != place(location)]
    op = trace.blocks.op[cause.growths[0].rows[-1]] if cause.growths else -1
    message, evidence = _message(history, cause), _evidence(trace, cause)
    if step := _runs_out_at(history, cause, reported):
        evidence["runs_out_at_step"] = step
    if cause.purpose:
        size, remedy = _fall_of_the_peak(history, cause), _growth_remedy(history, cause)
    else:
        size, remedy = cause.bytes, _leak_remedy(trace, cause) + _what_else_grows(cause, reported)
    return Finding(
        kind=cause.kind,
        severity="advice" if cause.purpose else "warning",
        message=message,
        rank=trace.processes[cause.process].rank,
        location=place(location),
        related=related(*others),
        op=op_name(trace, op),
        holder=holder.path if holder else None,
        bytes=size,
        bytes_per_step=cause.rate,
        remedy=remedy,
        device=device_of(trace, cause),
        evidence=evidence,
        blocks=cause.rows[:MAX_FINDING_BLOCKS].tolist(),
    )


def _allocations(trace: Trace, cause: Cause) -> list[Frame]:
    sizes: Counter[Frame | None] = Counter()
    for growth in cause.growths:
        sizes[trace.sites[growth.site].location] += growth.bytes
    lines = [(frame, size) for frame, size in sizes.most_common() if frame]
    return [frame for frame, size in lines if size >= _SHARE_SHOWN * lines[0][1]]


def _fall_of_the_peak(history: History, cause: Cause) -> int:
    blocks, timeline, rows = history.trace.blocks, timeline_of(history, cause), cause.rows
    rows = rows[blocks.device[rows] == blocks.device[rows[0]]]
    return timeline.peak - timeline.peak_without(replay_rows(blocks, rows))


def _runs_out_at(history: History, cause: Cause, reported: list[Cause]) -> int | None:
    """The step at which all that keeps growing on its device would fill it."""
    trace, ends, device = history.trace, history.step_ends, device_of(history.trace, cause)
    unending = [
        other
        for other in reported
        if other.growths and other.growths[0].across_steps and lasts(history, other)
        if device_of(trace, other) == device and not (other.holder and other.holder.bounded)
    ]
    rate = sum(other.rate for other in unending)
    if cause not in unending or not device or rate <= 0 or len(ends) < 2 or len(trace.ooms):
        return None
    hardware = trace.processes[cause.process].hardware.get(device)
    if hardware and hardware.capacity:
        (level,) = timeline_of(history, cause).highest(ends[-2:])
        room = max(hardware.capacity - int(level), 0)
    elif device == "cpu" and (left := headroom(trace, cause.process)) is not None:
        room = left
    else:
        return None
    done = int(trace.steps.of(cause.process).number[-1]) + 1
    return done + room // rate


def _message(history: History, cause: Cause) -> str:
    if pinned := cause.pinned:
        many = len(cause.rows) > 1
        return (
            f"{'views' if many else 'a view'} of {format_bytes(pinned.viewed)}"
            f" {'each keep' if many else 'keeps'} a storage of {format_bytes(pinned.storage)}"
            f" alive: {format_bytes(pinned.wasted)} wasted"
        )
    if cause.graph and cause.rate < 1024:
        return f"the autograd graph grows by {counted(cause.graph.nodes_per_step, 'node')} a step"
    growth, rate, total = cause.growths[0], format_bytes(cause.rate), format_bytes(cause.bytes)
    each = "a step" if growth.across_steps else "in each iteration of a loop"
    if cause.purpose:
        share = min(cause.bytes / timeline_of(history, cause).peak, 1)
        return f"{_name(cause)} grows by {rate} {each}, to {total} ({share:.0%} of the peak)"
    if cause.in_graph:
        return f"the autograd graph keeps {rate} more {each}, {total} in all"
    message = f"memory grows by {rate} {each}, {total} in all"
    if growth.released_ns != NEVER and not growth.across_steps:
        message += "; it is freed later, but has no use until then"
    return message


def _name(cause: Cause) -> str:
    """What the source calls the container."""
    if not cause.holder:
        return "memory"
    name = container(cause.holder).removesuffix("[*]").rpartition("(): ")[2]
    return "memory" if " " in name else f"`{name}`"


def _evidence(trace: Trace, cause: Cause) -> dict[str, object]:
    evidence: dict[str, object] = {}
    if cause.graph:
        evidence["graph_nodes_per_step"] = cause.graph.nodes_per_step
    if cause.purpose:
        evidence["no_leak_because"] = cause.purpose.reason
    elif "accesses" not in trace.features and not (cause.in_graph or cause.pinned):
        evidence["caution"] = "operators were not recorded, so it may be used later"
    return evidence


def _growth_remedy(history: History, cause: Cause) -> str:
    assert cause.purpose
    holder, (frame, when) = cause.holder, cause.purpose.reader
    classes = holder.library_classes if holder else []
    if _TRAINER_OUTPUTS in classes:
        return (
            "give Trainer a preprocess_logits_for_metrics that returns only what compute_metrics"
            " needs, such as logits.argmax(-1)"
        )
    if _METRIC in classes:
        if when == "at times" or (cause.growths[0].across_steps and lasts(history, cause)):
            return _RESET
        return "the metric keeps every prediction: give it thresholds=N, or compute_on_cpu=True"
    if holder and holder.via == "uncoalesced":
        is_gradient = holder.path.endswith(".grad")
        return "set .grad to None after each step" if is_gradient else _BY_WAY_HELD[holder.via]
    if cause.purpose.reason == BOUNDED:
        return "check that it fits in memory at its bound, or lower the bound"
    if when == "at times":
        reading = f"line {frame.line} has read it" if frame else "it has been read"
        return f"if each epoch should start afresh, clear it after {reading}; otherwise bound it"
    if when == "always":
        return "bound it, as with deque(maxlen=...) or a limit on its length, if it may run longer"
    if when == "unknown" and cause.growths[0].across_steps:
        return "clear it once it has been read, bound it, or reduce each batch before keeping it"
    return "reduce each batch to what is needed before keeping it, or write it out as you go"


def _leak_remedy(trace: Trace, cause: Cause) -> str:
    holder, how = cause.holder, cause.store.how if cause.store else ""
    if not holder:
        more = "" if "holders" in trace.features else "; `opscope run` shows what holds it"
        return f"drop the reference that keeps each step's memory{more}"
    if cause.pinned:
        return f"keep a copy, with {'.copy()' if holder.in_array else '.clone()'}, and not the view"
    if how == "create_graph":
        return "use torch.autograd.grad, or set .grad to None after each use"
    if holder.via == "cycle" and "Backward" in container(holder) and "grad_fn" in container(holder):
        return "use ctx.save_for_backward: an output kept on ctx forms a cycle with its own node"
    if holder.via == "cache" and "lru_cache[" not in holder.path:
        return remedies.BOUND_CACHE
    if holder.via == "uncoalesced" and OPTIMIZER in holder.library_classes:
        return (
            "use SparseAdam, no momentum, or dense gradients: the state for a sparse gradient is"
            " never coalesced, so it gains the rows of every step"
        )
    if holder.via in _BY_WAY_HELD:
        return _BY_WAY_HELD[holder.via]
    if _FINALIZER in holder.library_classes:
        return "call the finalizer's detach(), or give it no tensor: it holds its arguments"
    if not cause.in_graph:
        if _METRIC in holder.library_classes:
            return _RESET
        return remedies.KEEP_LESS
    if _is_inference(trace, cause):
        if _is_on_a_thread(trace, cause):
            return "enter torch.no_grad() inside the thread's function: no_grad is per thread"
        return "run this under torch.no_grad(), or keep a .detach() or .item() of the value"
    if how == "accumulate":
        return ".detach() the value that is carried to the next step, or use .item() for a number"
    return "keep a .detach() of the value, or .item() for a number; evaluate under torch.no_grad()"


def _what_else_grows(cause: Cause, reported: list[Cause]) -> str:
    """Cutting the graph off leaves the values, which grow as before."""
    if cause.kind != "leak" or not cause.in_graph:
        return ""
    line = store_frame(cause.store)
    are_read = any(line and o.purpose and store_frame(o.store) == line for o in reported)
    are_unread = any(
        size >= _SHARE_SHOWN * cause.bytes and not holder.in_graph for size, holder in cause.holders
    )
    if not (are_read or are_unread):
        return ""
    return ". The values grow too: keep less of each, or clear them once they have been read"


def _sites(trace: Trace, cause: Cause) -> list[Site]:
    heads = [holder.graph.site for _, holder in cause.holders if holder.graph]
    sites = [trace.sites[growth.site] for growth in cause.growths] + heads
    return [site for site in sites if isinstance(site, Site)]


def _is_on_a_thread(trace: Trace, cause: Cause) -> bool:
    outermost = (site.stack[-1] for site in _sites(trace, cause) if site.stack)
    return any(frame.file.endswith("/threading.py") for frame in outermost)


def _is_inference(trace: Trace, cause: Cause) -> bool:
    """Whether no backward pass goes through it: there is none, or it runs apart from the steps."""
    if not runs_backward(trace):
        return True
    apart = cause.growths and (not cause.growths[0].across_steps or _is_on_a_thread(trace, cause))
    stacks = {trace.sites[growth.site].stack for growth in cause.growths}
    return bool(apart) and not any(site.forward in stacks for site in trace.sites)
