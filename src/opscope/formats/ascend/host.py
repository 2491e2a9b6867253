"""From the host's nested ranges to top-level operators, and from those to kernels."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from opscope.formats.ascend.file_data import FileData, Spans
from opscope.formats.nesting import innermost, latest, outermost
from opscope.formats.torch_names import NODE_PREFIX
from opscope.trace.columns import groups, look_up
from opscope.trace.lookup import at_rows
from opscope.trace.model import KernelKind, Kernels, Ops, Trace
from opscope.trace.table import Column

# Annotations have the category of operators here, so only the form of the name tells them apart.
_OPERATOR = re.compile(r"\w+::\w+(?:\.\w+)?")
_UNKNOWN = dict.fromkeys(("op", "launch_ns", "stream", "task_id", "batch_id"), -1) | {"device": 0}
_SAME_START_NS = 2000  # files of one export round the same start differently


def find_ops(host: FileData, trace: Trace) -> Ops:
    """A range that launches a kernel outside any operator counts as one: an extension's call."""
    spans, linked = host.spans, host.launch_threads >= 0
    chosen = np.array([bool(_OPERATOR.fullmatch(text)) for text in trace.strings])[spans.name]
    launch_ns = host.kernels.launch_ns[linked]
    launcher = latest(spans.thread, spans.begin_ns, host.launch_threads[linked], launch_ns)
    chosen[launcher[at_rows(spans.begin_ns, launcher, -1) == launch_ns]] = True
    candidates = spans.take(chosen)
    top = candidates.take(outermost(candidates.thread, candidates.begin_ns, candidates.end_ns))
    return Ops(top.begin_ns, top.end_ns, top.name, _sites(top, spans, trace), top.thread)


def op_at(ops: Ops, thread: Column, time_ns: Column) -> Column:
    return innermost(ops.thread, ops.begin_ns, ops.end_ns, thread, time_ns)


def linked_kernels(kernels: Kernels, host: FileData, ops: Ops) -> Kernels:
    """`kernels` with the operators, launches and streams that `host` knows, and its copies."""
    known = replace(host.kernels, op=op_at(ops, host.launch_threads, host.kernels.launch_ns))
    if kernels is host.kernels:
        return known
    # A kernel's match is the one of its name that starts nearest to it.
    before = latest(known.name, known.begin_ns, kernels.name, kernels.begin_ns)
    after = latest(known.name, -known.begin_ns, kernels.name, -kernels.begin_ns)
    starts = np.append(known.begin_ns, -(2**62))
    early, late = (np.abs(starts[row] - kernels.begin_ns) for row in (before, after))
    match = np.where(
        np.minimum(early, late) > _SAME_START_NS, -1, np.where(early <= late, before, after)
    )
    filled = {}
    for name, unknown in _UNKNOWN.items():
        own = getattr(kernels, name)
        filled[name] = np.where(own == unknown, at_rows(getattr(known, name), match, unknown), own)
    has_copies = (kernels.kind == KernelKind.COPY).any()
    copies = known.take((known.kind == KernelKind.COPY) & ~has_copies)
    return Kernels.concatenate([replace(kernels, **filled), copies])


def _sites(ops: Spans, spans: Spans, trace: Trace) -> Column:
    """A backward operator has no stack. Its node shares a number with the forward operator."""
    is_node = np.array([text.startswith(NODE_PREFIX) for text in trace.strings])[spans.name]
    nodes, forward = spans.take(is_node), spans.take(~is_node & (spans.site > 0))
    node = innermost(nodes.thread, nodes.begin_ns, nodes.end_ns, ops.thread, ops.begin_ns)
    inside = node >= 0
    # Operators that make no node repeat the number of the next that does, so take the last.
    forward = forward.take(np.argsort(-forward.end_ns, kind="stable"))
    made_at = look_up(forward.sequence, forward.site, nodes.sequence, 0)
    keys = ops.site[inside], nodes.name[node[inside]], made_at[node[inside]]
    first, group = groups(*keys)
    added = [
        trace.sites.add(
            trace.sites[own]._replace(
                node=trace.strings[name].removeprefix(NODE_PREFIX),
                forward=trace.sites[origin].stack,
            )
        )
        for own, name, origin in zip(*(key[first].tolist() for key in keys), strict=True)
    ]
    sites = ops.site.copy()
    sites[inside] = np.array(added, np.int64)[group]
    return sites
