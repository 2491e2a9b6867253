"""Run every analysis on one trace, and gather the results."""

from __future__ import annotations

from opscope.analysis import host, leaks
from opscope.analysis.context import Context
from opscope.analysis.device_time import device_time
from opscope.analysis.host.usage import host_usage
from opscope.analysis.operators import operator_costs
from opscope.analysis.options import Options, unsuppressed
from opscope.analysis.passes import PASSES
from opscope.analysis.peak import explain_peak
from opscope.analysis.results import SEVERITIES, Counts, Finding, ProcessSummary, Report, Source
from opscope.analysis.step_time import step_time
from opscope.analysis.steps import main_steps
from opscope.analysis.what_if import what_if
from opscope.log.codes import Origin
from opscope.trace.model import BEFORE, NEVER, KernelKind, Trace


def summarise(trace: Trace, options: Options) -> Report:
    context = Context(trace, options)
    findings: list[Finding] = []
    not_analysed: dict[str, str] = {}
    for analysis in PASSES:
        findings += analysis.find(context)
        not_analysed |= analysis.blind_spots(context)
    kept = unsuppressed(findings, options.suppress)
    devices = {name: explain_peak(trace, name, line) for name, line in context.timelines.items()}
    if "cpu" in devices:
        devices["cpu"].lower_bound = any(process.engine == "python" for process in trace.processes)
    begin, end = trace.span()
    return Report(
        source=Source(
            format=trace.format,
            complete=trace.complete,
            path=trace.path,
            begin_ns=begin,
            duration_ns=end - begin if trace.timed else None,
        ),
        counts=_counts(trace),
        devices=devices,
        host=host_usage(trace),
        processes=[
            ProcessSummary(**{key: getattr(p, key) for key in ProcessSummary.__struct_fields__})
            for p in trace.processes
        ],
        findings=sorted(kept, key=lambda finding: SEVERITIES.index(finding.severity)),
        suppressed=len(findings) - len(kept),
        operators=operator_costs(trace),
        step_time=step_time(trace),
        device_time=device_time(trace),
        explained_growth=leaks.explained_growth(context) + host.explained_growth(context),
        what_if=what_if(context, kept),
        not_analysed=not_analysed,
        caveats=list(trace.caveats),
    )


def _counts(trace: Trace) -> Counts:
    blocks, kernels = trace.blocks, trace.kernels
    own = blocks.origin != Origin.INHERITED
    compute = kernels.kind == KernelKind.COMPUTE
    omitted = int(trace.omitted_blocks.count.sum())
    counts = {
        "ops": trace.op_count(),
        "allocations": int((own & (blocks.alloc_ns != BEFORE)).sum()) + omitted,
        "frees": int((own & (blocks.free_ns != NEVER)).sum()) + omitted,
        "steps": step_count(trace),
        "kernels": int(compute.sum()),
        "kernel_time_ns": int((kernels.end_ns - kernels.begin_ns)[compute].sum()),
        "oom_events": len(trace.ooms),
        "dropped": sum(process.dropped for process in trace.processes),
    }
    return Counts(**(counts | trace.counts))


def step_count(trace: Trace) -> int:
    if len(trace.step_memory):  # it still numbers the steps that were merged to save space
        return int(trace.step_memory.step.max()) + 1
    return len(main_steps(trace))
