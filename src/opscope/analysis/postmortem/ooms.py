"""Allocations that failed, and whether the job outlived them."""

from __future__ import annotations

import re

import numpy as np

from opscope.analysis.fragmentation.oom_causes import explain_oom
from opscope.analysis.postmortem.endings import Live, Raised, add_live, raised
from opscope.analysis.results import Finding, place, related
from opscope.common.units import format_bytes, parse_bytes
from opscope.trace.lookup import op_name
from opscope.trace.model import Trace

_MESSAGE = re.compile(
    r"out of memory|can't allocate memory|not enough memory|std::bad_alloc"
    r"|cannot allocate memory|STATUS_ALLOC_FAILED",
    re.IGNORECASE,
)
_REQUEST = re.compile(r"(?:tried|unable) to allocate (\d+(?:\.\d+)?)\.? ?([KMGT]iB|bytes)", re.I)
_DEVICE = re.compile(r"\b(GPU|NPU) (\d+)")
_MAX_LINES = 20
_REMEDIES = {
    "activation": "Activations fill it: use a smaller batch or activation checkpointing, or"
    " `torch.no_grad()` if no backward follows.",
    "parameter": "Parameters fill it: use a smaller dtype, or shard the model.",
    "gradient": "Gradients fill it: freeze some layers, or shard the model.",
    "optimizer_state": "Optimizer state fills it: shard it, or use an optimizer that keeps less.",
}


def find_ooms(trace: Trace) -> tuple[list[Finding], set[int]]:
    """The findings, and the processes that a failed allocation ended."""
    ooms, findings, out_of_memory = trace.ooms, [], set()
    for process in range(len(trace.processes)):
        rows = np.flatnonzero(ooms.process == process)
        rows = rows[np.argsort(ooms.time_ns[rows], kind="stable")].tolist()
        error = raised(trace, process)
        error = error if error and _is_about_memory(error) else None
        fatal = rows[-1] if rows and _was_fatal(trace, rows[-1], error) else None
        by_line: dict[object, list[int]] = {}
        for row in reversed(rows):
            line = trace.sites[ooms.site[row]].location
            by_line.setdefault((line, ooms.device[row]), []).append(row)
        for latest, *earlier in list(by_line.values())[:_MAX_LINES]:
            findings.append(_failed_request(trace, latest, len(earlier), latest == fatal))
        if error and fatal is None:
            findings.append(_raised_only(trace, process, error))
        if error or fatal is not None:
            out_of_memory.add(process)
    return findings, out_of_memory


def _is_about_memory(error: Raised) -> bool:
    generic = error.type in ("RuntimeError", "AcceleratorError", "OSError")
    says_so = generic and bool(_MESSAGE.search(error.message))
    # A launcher's exception quotes its child's, which has a finding of its own.
    quotes = "Traceback" in error.message
    return not quotes and (error.type.endswith("MemoryError") or says_so)


def _was_fatal(trace: Trace, row: int, error: Raised | None) -> bool:
    """Whether a process's last failed request is what ended it."""
    number, time_ns = trace.ooms.process[row], trace.ooms.time_ns[row]
    process, blocks, ops = trace.processes[number], trace.blocks, trace.ops
    went_on = bool(
        ((ops.begin_ns > time_ns) & (ops.process == number)).any()
        if len(ops)
        else ((blocks.alloc_ns > time_ns) & (blocks.process == number)).any()
    )
    if error:  # handlers may run operators, to save a checkpoint say, before they raise it again
        line = trace.sites[trace.ooms.site[row]].location
        same = place(line) == place(error.location) or not went_on
        return same and error.type != "MemoryError"
    if went_on or process.state == "running" or process.exit_status == 0:
        return False
    # multiprocessing and the launchers catch their children's exceptions.
    caught_unseen = process.rank is not None or any(
        frame.function == "_bootstrap" and "multiprocessing" in frame.file
        for frame in trace.sites[trace.ooms.site[row]].stack
    )
    ended_badly = process.state == "died" or bool(process.exit_status)
    return not trace.is_recording or ended_badly or caught_unseen


def _failed_request(trace: Trace, row: int, earlier: int, fatal: bool) -> Finding:
    ooms = trace.ooms
    process, size, op = int(ooms.process[row]), max(int(ooms.size[row]), 0), ooms.op[row]
    site = trace.sites[ooms.site[row]]
    # Another tool's file does not say how the program ended, nor that the failure was expected.
    survived = "advice" if trace.is_recording else "warning"
    finding = Finding(
        kind="oom",
        severity="error" if fatal else survived,
        message="",
        rank=trace.processes[process].rank,
        location=place(site.location),
        related=related(("inside", site.library_location)),
        op=op_name(trace, op),
        bytes=size,
        device=trace.strings[ooms.device[row]],
    )
    live = add_live(finding, trace, process, int(ooms.time_ns[row]))
    request = f"A request for {format_bytes(size)}" if size else "A request"
    during = f" in {finding.op}" if finding.op else ""
    during += f" (backward, {site.node})" if site.node else ""
    sentences = [
        f"{request} on {finding.device} failed{during}, with {format_bytes(live.size)} live."
    ]
    cause = explain_oom(trace, row)
    if cause:
        sentences.append(cause.message)
    if not fatal:
        sentences.append("The program went on.")
    if earlier:
        sentences.append(f"This line failed {earlier + 1:,} times in all.")
    finding.message = " ".join(sentences)
    if cause and (cause.fragmented or (fatal and cause.in_other_pools)):
        finding.remedy = cause.remedy
    elif not fatal:
        finding.remedy = "Nothing, if it was expected, as in a search for the largest batch."
    else:
        finding.remedy = f"{cause.remedy if cause else ''} {_remedy(size, live)}".lstrip()
    return finding


def _raised_only(trace: Trace, process: int, error: Raised) -> Finding:
    """A failure in an allocator that is not recorded, such as NumPy's or Python's own."""
    request, device = _REQUEST.search(error.message), _DEVICE.search(error.message)
    finding = Finding(
        kind="oom",
        severity="error",
        message="",
        rank=trace.processes[process].rank,
        location=place(error.location),
        bytes=parse_bytes(request[1] + request[2].replace("bytes", "")) if request else 0,
    )
    if device:
        finding.device = f"{'cuda' if device[1] == 'GPU' else 'npu'}:{device[2]}"
    elif error.type == "MemoryError":
        finding.device = "cpu"
    live = add_live(finding, trace, process, _last_busy_ns(trace, process, error.time_ns))
    said = error.message.partition("\n")[0][:200]
    finding.message = (
        f"The program raised {error.type}{f' ({said})' if said else ''}, with"
        f" {format_bytes(live.size)} of tensors live."
    )
    finding.remedy = _remedy(finding.bytes, live)
    return finding


def _last_busy_ns(trace: Trace, process: int, before_ns: int) -> int:
    """The exception is noted after the stack has unwound, and freed what was live."""
    blocks = trace.blocks
    own = (blocks.process == process) & (blocks.alloc_ns <= before_ns)
    ops = (trace.ops.process == process) & (trace.ops.end_ns <= before_ns)
    return int(
        max(blocks.alloc_ns.max(initial=0, where=own), trace.ops.end_ns.max(initial=0, where=ops))
    )


def _remedy(request: int, live: Live) -> str:
    if request > live.size:
        return "The request is larger than all that was live: check its shape, or work in chunks."
    general = "Shrink the batch, or free what the largest lines hold before this one runs."
    return _REMEDIES.get(live.largest_category, general)
