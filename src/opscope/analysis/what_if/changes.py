"""Changes to a training job that lower its peak.

Each function gives None where its change does not apply. A change rewrites the blocks as the
changed program would have made them, so one can be applied on top of another.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opscope.analysis.steps import main_steps
from opscope.analysis.what_if.training import TICK, Training, stretches
from opscope.log.codes import Role
from opscope.trace.lookup import at_rows
from opscope.trace.model import Blocks
from opscope.trace.table import Column

_CHUNKS = 8
_RANKS = 4
_FUSED_FILES = ("/torch/optim/adam.py", "/torch/optim/sgd.py", "/torch/optim/adagrad.py")
_STATE = ("parameter", "buffer", "gradient", "optimizer_state")


class Change(NamedTuple):
    name: str
    trouble: int  # orders the changes by their cost, for choosing the cheapest set
    cost: str
    how: str
    apply: Callable[[Blocks], Blocks]


def chunked_loss(job: Training) -> Change | None:
    inputs = job.inputs_of("aten::cross_entropy_loss", "aten::log_softmax.int")
    inputs = [(row, layout) for row, layout in inputs if len(layout.shape) > 1]
    if not inputs:
        return None
    row, layout = max(inputs, key=lambda pair: job.blocks.size[pair[0]])
    classes = layout.shape[1] if len(layout.shape) == 2 else max(layout.shape[1:])
    logits = int(job.blocks.size[row])
    at_the_head = job.repeated.of_site < 0 if job.repeated else np.ones(len(job.trace.sites), bool)
    if math.prod(layout.shape) < _CHUNKS * classes or classes < 100:
        return None

    # What outlasts its step is kept by something other than the loss, such as a leak.
    lasting = np.zeros(len(job.trace.sites), bool)
    kept = _like(job.blocks, logits, classes) & ~_lasts_a_step(job, job.blocks)
    lasting[job.blocks.site[kept]] = True
    at_the_head &= ~lasting

    def apply(blocks: Blocks) -> Blocks:
        large = (
            _like(blocks, logits, classes) & at_the_head[blocks.site] & ~job.are(blocks, *_STATE)
        )
        return _shrunk(blocks, large, _CHUNKS)

    return Change(
        "chunked_loss",
        2,
        "the last layer runs twice",
        f"Apply the last layer and the loss to {_CHUNKS} chunks of the rows, each under"
        " torch.utils.checkpoint, or use a fused linear cross-entropy.",
        apply,
    )


def _like(blocks: Blocks, logits: int, classes: int) -> Column:
    """As large as the logits, in any type of float, and with or without their last position."""
    return (
        (blocks.size % classes == 0)
        & (0.45 * logits <= blocks.size)
        & (blocks.size <= 2.2 * logits)
    )


def checkpoint(job: Training) -> Change | None:
    if not (repeated := job.repeated):
        return None

    def apply(blocks: Blocks) -> Blocks:
        module, backward = repeated.of_site[blocks.site], job.backward[blocks.site]
        saved = job.are(blocks, "activation")
        saved &= job.backward[blocks.free_site] | (blocks.free_ns >= job.end)
        free_ns, copies = blocks.free_ns.copy(), []
        forward = np.flatnonzero(~backward & ~job.are(blocks, *_STATE))
        later = np.flatnonzero(backward & (module >= 0))
        begins = later[stretches(module[later])[0]]
        output = None
        for first, last in zip(*stretches(module[forward]), strict=True):
            rows = forward[first : last + 1]
            if module[rows[0]] < 0 or not saved[rows].any():
                output = rows[-1]
                continue
            end, released = blocks.alloc_ns[rows[-1]] + 1, blocks.free_ns[rows[saved[rows]]]
            if output is not None and blocks.free_ns[output] >= blocks.alloc_ns[rows[0]]:
                free_ns[output] = max(free_ns[output], released.max())  # it is this call's input
            output = rows[blocks.free_ns[rows] > end][-1]
            inner = rows[rows != output]
            free_ns[inner[saved[inner]]] = end
            own = blocks.alloc_ns[begins[module[begins] == module[rows[0]]]]
            own = own[(end < own) & (own <= np.median(released))]
            if len(own):
                copies.append(_recomputed(blocks.take(inner), saved[inner], end, int(own[-1])))
        return _joined(replace(blocks, free_ns=free_ns), *copies)

    return Change(
        "checkpoint",
        4,
        "their forward pass runs twice",
        f"Call each of {repeated.pattern} through torch.utils.checkpoint.checkpoint(block, x,"
        " use_reentrant=False); with transformers, set gradient_checkpointing=True.",
        apply,
    )


def _recomputed(call: Blocks, saved: Column, end: int, when: int) -> Blocks:
    """The blocks of a call, made again just before `when`."""
    times = np.unique(np.append(call.alloc_ns, call.free_ns.clip(None, end)))
    alloc_ns, free_ns = (
        when - len(times) + times.searchsorted(own.clip(None, end))
        for own in (call.alloc_ns, call.free_ns)
    )
    return replace(
        call, alloc_ns=alloc_ns, free_ns=np.where(saved, call.free_ns.clip(when), free_ns)
    )


def accumulate(job: Training) -> Change | None:
    blocks, layouts = job.blocks, job.trace.layouts
    fed = job.layouts(blocks.take(job.are(blocks, "input", "activation")))
    leading = np.array([layout.shape[0] if layout.shape else 0 for layout in layouts])[fed]
    if not leading.any():
        return None
    batch = int(np.bincount(leading[leading > 0].clip(None, 2**20)).argmax())
    parts = next((count for count in (4, 2, 3) if batch % count == 0), None)
    if not parts:
        return None

    def apply(blocks: Blocks) -> Blocks:
        return _with_gradients_kept(job, _shrunk(blocks, _grows_with_the_batch(job, blocks), parts))

    return Change(
        "accumulate",
        3,
        "smaller kernels; BatchNorm and losses that compare samples see the smaller batch",
        f"Divide the batch size by {parts}, and step the optimizer after {parts} backward passes;"
        f" with a trainer, multiply its gradient accumulation steps by {parts}.",
        apply,
    )


def _grows_with_the_batch(job: Training, blocks: Blocks) -> Column:
    weights = blocks.size[job.are(blocks, "parameter")]
    saved = blocks.size[job.are(blocks, "activation")]
    # A weight's gradient on its way to `.grad`, or its copy for autocast.
    for_a_weight = np.isin(blocks.size, np.setdiff1d(weights, saved)) & job.backward[blocks.site]
    passing = job.are(blocks, "activation") | (
        _lasts_a_step(job, blocks) & ~job.are(blocks, *_STATE)
    )
    return passing & ~for_a_weight & ~job.in_optimizer[blocks.site]


def _lasts_a_step(job: Training, blocks: Blocks) -> Column:
    """A mask of those that see at most two steps end. The last loss stays into the next step."""
    ends = job.ticks(main_steps(job.trace).end_ns)
    return ends.searchsorted(blocks.free_ns) - ends.searchsorted(blocks.alloc_ns) <= 2


def _with_gradients_kept(job: Training, blocks: Blocks) -> Blocks:
    """From the second micro-batch on, `.grad` is there throughout, and each new one is added."""
    gradient = job.are(blocks, "gradient") & job.backward[blocks.site]
    if not gradient.any():
        weights = blocks.take(job.are(blocks, "parameter") & (blocks.free_ns >= job.end))
        kind = np.full(len(weights), job.trace.strings.add("gradient"))
        return _joined(blocks, replace(weights, category=kind))
    made = blocks.take(gradient)
    earlier = np.append(0, np.sort(made.free_ns))
    since = earlier[earlier.searchsorted(made.alloc_ns, "right") - 1]
    since = np.maximum(since, blocks.alloc_ns[job.are(blocks, "activation")].min(initial=job.end))
    passing = np.full(len(made), job.trace.strings.add("temporary"))
    return _joined(
        blocks.take(~gradient),
        replace(made, alloc_ns=np.minimum(since, made.alloc_ns)),
        replace(made, free_ns=made.alloc_ns + TICK // 2, category=passing),
    )


def backward_each(job: Training) -> Change | None:
    """A loop whose passes share only their scalar losses, and then get one backward together."""
    trace, blocks, accesses = job.trace, job.blocks, job.accesses
    backward = job.backward[blocks.site]
    saved = np.flatnonzero(job.are(blocks, "activation") & job.backward[blocks.free_site])
    if not len(saved):
        return None
    # The operators that end a pass make scalars, once in each.
    is_scalar = np.array([bool(layout.dtype) and not layout.shape for layout in trace.layouts])
    losses = np.flatnonzero(
        is_scalar[job.layouts(blocks)] & at_rows(trace.ops.builds_graph, blocks.op)
    )
    passes_before = np.cumsum(np.diff(backward.astype(int), prepend=0) > 0)
    points = blocks.site.astype(np.int64) << 32 | at_rows(trace.ops.name, blocks.op)
    ends = losses[points[losses] == points[losses[:1]]]
    ends = ends[stretches(blocks.op[ends])[1]]
    if len(ends) < 2 or not (together := np.diff(passes_before[ends]) == 0).any():
        return None
    end_ticks = blocks.alloc_ns[ends]
    own_pass = end_ticks.searchsorted(blocks.alloc_ns)
    reads = accesses.take((accesses.role == Role.READ) & ~job.backward[trace.ops.site[accesses.op]])
    read_in = end_ticks.searchsorted(job.ticks(trace.ops.begin_ns[reads.op]))
    from_graph = at_rows(trace.ops.builds_graph, blocks.op)[reads.block] & ~is_scalar[reads.layout]
    carried = from_graph & trace.ops.builds_graph[reads.op] & (read_in > own_pass[reads.block])
    if carried.any():  # as a recurrent state is
        return None

    def apply(blocks: Blocks) -> Blocks:
        number = end_ticks.searchsorted(blocks.alloc_ns)
        early = np.append(together, [False, False])[number] & job.are(blocks, "activation", "input")
        early &= job.backward[blocks.free_site] & ~job.backward[blocks.site]
        free_ns = np.where(
            early, at_rows(end_ticks, number.clip(None, len(ends) - 1)) + 1, blocks.free_ns
        )
        return _with_gradients_kept(job, replace(blocks, free_ns=free_ns))

    where = trace.sites[blocks.site[ends[0]]].location
    return Change(
        "backward_each",
        1,
        "none, if the losses are only added up",
        f"Call backward() on each micro-batch's loss{f' (line {where.line})' if where else ''}, and"
        " add up only its .detach().",
        apply,
    )


def bfloat16(job: Training) -> Change | None:
    dtypes = np.array([layout.dtype for layout in job.trace.layouts])
    saved = job.blocks.take(job.are(job.blocks, "activation", "parameter"))
    narrow = np.isin(dtypes[job.layouts(saved)], ("bfloat16", "float16"))
    if narrow.any() or "float32" not in dtypes[job.layouts(saved)]:
        return None
    # A program that asks for a tensor in float32, as for its loss, will get a copy in that.
    accesses, trace = job.accesses, job.trace
    asked = trace.ops.name[accesses.op] == trace.strings.find("aten::to.dtype")
    widened = job.blocks.serial[accesses.block[asked & (dtypes[accesses.layout] == "float32")]]
    sites = job.blocks.site[np.isin(job.blocks.serial, widened) & ~job.are(job.blocks, *_STATE)]
    logits = [row for row, _ in job.inputs_of("aten::cross_entropy_loss")]
    wide_loss = np.isin(job.blocks.site[logits], sites).any()
    loss_bytes = job.blocks.size[logits if wide_loss else []]

    def apply(blocks: Blocks) -> Blocks:
        halved = np.isin(dtypes[job.layouts(blocks)], ("float32", ""))
        halved &= ~np.isin(blocks.size, loss_bytes) | np.isin(blocks.site, sites)
        return _shrunk(blocks, halved, 2)

    return Change(
        "bfloat16",
        6,
        "results change, and small updates are lost: compare the loss",
        "Keep the model and its inputs in bfloat16, with model.to(torch.bfloat16).",
        apply,
    )


def optimizer(job: Training) -> Change | None:
    can_fuse = np.array(
        [bool(site.stack) and site.stack[0].file.endswith(_FUSED_FILES) for site in job.trace.sites]
    )

    def apply(blocks: Blocks) -> Blocks:
        return blocks.take(~can_fuse[blocks.site] | job.are(blocks, *_STATE))

    return Change("optimizer", 0, "none", "Pass fused=True to the optimizer.", apply)


def shard(job: Training) -> Change | None:
    trace, repeated = job.trace, job.repeated
    names = [trace.strings[name] for name in np.unique(trace.ops.name)]
    if not repeated or any("allgather" in name or "all_gather" in name for name in names):
        return None
    ranks = max([process.world_size or 0 for process in trace.processes])
    ranks = ranks if ranks > 1 else _RANKS

    def apply(blocks: Blocks) -> Blocks:
        module = at_rows(repeated.of_name, blocks.module.clip(None, len(repeated.of_name)), -1)
        weights = job.are(blocks, "parameter") & (blocks.free_ns - blocks.alloc_ns > job.end // 2)
        sizes = np.bincount(module[weights] + 1, blocks.size[weights], 2)
        outer, layer = int(sizes[0]), int(sizes[1:].max())
        # The gradients outside the layers stay whole until backward ends.
        whole = job.are(blocks, "gradient") & (repeated.of_site[blocks.site] < 0)
        sharded = job.are(blocks, *_STATE) | job.in_optimizer[blocks.site]
        first, last = stretches(job.backward[blocks.site].astype(int))
        passes = job.backward[blocks.site[first]]
        begins, ends = blocks.alloc_ns[first[passes]], blocks.alloc_ns[last[passes]] + 1
        if not len(ends):
            begins = ends = np.array([job.end])
        kept = blocks.take(whole)
        until = at_rows(ends, ends.searchsorted(kept.alloc_ns).clip(None, len(ends) - 1))
        # A layer in backward has its weights, the next one's, its gradients and their copy.
        gathered = Blocks(np.full(len(ends), outer + 4 * layer), alloc_ns=begins, free_ns=ends)
        reduced = Blocks(np.full(len(ends), outer), alloc_ns=ends - 1, free_ns=ends)
        return _joined(
            _shrunk(blocks, sharded, ranks), replace(kept, free_ns=until), gathered, reduced
        )

    return Change(
        "shard",
        9,
        f"{ranks} devices, and communication in every layer",
        f"Shard over {ranks} ranks: call torch.distributed.fsdp.fully_shard on each of"
        f" {repeated.pattern} and then on the model. The peak is for each rank, with this batch.",
        apply,
    )


def _shrunk(blocks: Blocks, chosen: Column, times: int) -> Blocks:
    return replace(blocks, size=np.where(chosen, blocks.size // times, blocks.size))


def _joined(*parts: Blocks) -> Blocks:
    blocks = Blocks.concatenate(parts)
    return blocks.take(np.argsort(blocks.alloc_ns, kind="stable"))


# In the order in which they are combined: those that look for blocks by their size come first.
CHANGES = (chunked_loss, bfloat16, checkpoint, backward_each, accumulate, optimizer, shard)
