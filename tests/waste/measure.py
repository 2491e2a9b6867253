"""Record each program in a folder, and have torch.profiler measure it and its fixed version."""

import gc
import json
import sys
from itertools import accumulate
from pathlib import Path

import torch

import opscope


def run(script):
    names = {"__name__": "__main__"}
    exec(compile(script.read_text(), str(script), "exec"), names)
    return names


def profiled_peak(script):
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        names = run(script)
    names.clear()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def main(folder):
    torch.optim.SGD([torch.zeros(1)]).step()  # imports much, and leaves cycles behind
    gc.collect()
    gc.freeze()
    savings = {}
    for script in sorted(folder.glob("*.py")):
        gc.collect()
        with opscope.record(script.with_suffix(".opscope")):
            names = run(script)
        names.clear()
        if (fixed := script.with_suffix(".fixed")).exists():
            savings[script.stem] = profiled_peak(script) - profiled_peak(fixed)
    print(json.dumps(savings))


main(Path(sys.argv[1]))
