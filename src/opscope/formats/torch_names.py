"""What PyTorch's profiler calls steps, autograd nodes and devices, in whichever tool's file."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from opscope.trace.columns import translate
from opscope.trace.model import Steps
from opscope.trace.table import Column

PROFILER_STEP = re.compile(r"ProfilerStep#(\d{1,18})$")
NODE_PREFIX = "autograd::engine::evaluate_function: "
ROCM, PRIVATE_USE = 6, 20
DEVICE_TYPES = {  # c10::DeviceType
    0: "cpu",
    1: "cuda",
    ROCM: "cuda",  # as torch calls it
    9: "xla",
    12: "xpu",
    13: "mps",
    15: "hpu",
    19: "mtia",
    PRIVATE_USE: "privateuseone",
}


def annotated_steps(
    names: Sequence[str], name: Column, begin: Column, end: Column, start_ns: int
) -> tuple[Steps, str]:
    """The steps that these spans mark, and their `step_source`. A begin of -1 is unknown.

    The profiler marks steps only if it was given a schedule. Otherwise they run from `start_ns`
    and end with each update of the busiest optimizer.
    """
    marked = np.flatnonzero(translate(name, lambda n: bool(PROFILER_STEP.match(names[n]))))
    if len(marked := marked[begin[marked] >= 0]):
        marked = marked[np.argsort(begin[marked], kind="stable")]
        numbers = [int(names[n].partition("#")[2]) for n in name[marked]]
        return Steps(begin[marked], end[marked], np.array(numbers)), "profiler"
    updates = name[translate(name, lambda n: names[n].startswith("Optimizer.step#")) > 0]
    if not len(updates):
        return Steps(), ""
    ends = np.sort(end[name == np.bincount(updates).argmax()])
    begins = np.append(min(start_ns, ends[0]), ends[:-1])
    return Steps(begins, ends, np.arange(len(ends))), "optimizer"
