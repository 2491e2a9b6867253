"""A kernel's fault, which the host learns of only at some later call."""

from __future__ import annotations

import re

from opscope.analysis.postmortem.endings import raised
from opscope.analysis.results import Finding, place
from opscope.trace.model import Trace

# How each runtime words such a fault, by the variable that makes its launches wait for the kernel.
_FAULTS = {
    "CUDA_LAUNCH_BLOCKING": re.compile(
        r"device-side assert|illegal (memory access|instruction)|misaligned address"
        r"|unspecified launch failure|(CUBLAS|CUDNN)_STATUS_EXECUTION_FAILED"
    ),
    "ASCEND_LAUNCH_BLOCKING": re.compile(
        r"ASCEND_LAUNCH_BLOCKING|stream synchronize failed|(aicore|aicpu|vector core) exception",
        re.IGNORECASE,
    ),
}


def find_device_faults(trace: Trace, out_of_memory: set[int]) -> list[Finding]:
    """`out_of_memory` has the processes that a failed allocation ended."""
    findings = []
    for number, process in enumerate(trace.processes):
        error = raised(trace, number)
        # A launcher quotes its child's exception.
        if not error or number in out_of_memory or "Traceback" in error.message:
            continue
        variable = next((v for v, words in _FAULTS.items() if words.search(error.message)), None)
        if variable:
            said = error.message.strip().partition("\n")[0][:200]
            finding = Finding(
                kind="crash",
                severity="error",
                message=f"The device faulted ({said}). Kernels run after they are launched, so this"
                " line may be a later one than the line that caused it.",
                rank=process.rank,
                location=place(error.location),
                remedy=f"Run again with {variable}=1, which raises at the operator that faults.",
                time_ns=error.time_ns,
            )
            findings.append(finding)
    return findings
