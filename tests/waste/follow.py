"""Record each program in a folder, follow opscope's advice, and see what that does.

torch.profiler measures the saving. The results are compared over a run that is several times as
long, and so reaches branches that the recorded one did not.
"""

import contextlib
import gc
import io
import json
import re
import sys
from itertools import accumulate
from pathlib import Path

import torch

import opscope

LONGER = 3


def edited(source, edits):
    lines = source.splitlines()
    slots = [[line] for line in lines]

    def indent(number):
        return re.match(" *", lines[number - 1])[0]

    for edit in edits:
        first, last, code = edit["first_line"], edit["last_line"], edit["code"]
        chosen = lines[first - 1 : last]
        if edit["action"] == "add":
            slots[last - 1].append(indent(first) + code)
            continue
        slots[first - 1 : last] = [[] for _ in chosen]
        if edit["action"] == "wrap":
            slots[first - 1] = [indent(first) + code, *("    " + line for line in chosen)]
        elif edit["action"] == "move":
            before = edit["before_line"]
            slots[before - 1][:0] = [indent(before) + line[len(indent(first)) :] for line in chosen]
    return "\n".join(line for slot in slots for line in slot)


def run(source, file="<edited>"):
    names = {"__name__": "__main__"}
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(source, file, "exec"), names)
    return names, printed.getvalue()


def peak(source):
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        names, _ = run(source)
    names.clear()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


class Scalars(torch.overrides.TorchFunctionMode):
    def __init__(self):
        self.values = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.dim() and function is not torch.empty:
            self.values.append(repr(result.item()))
        return result


def results(source):
    """What a longer run prints, and every sum, mean and loss that it computes."""
    longer = re.sub(r"(for (?:step|epoch|trial) in range\()", rf"\g<1>{LONGER} * ", source)
    try:
        with Scalars() as scalars:
            _, printed = run(longer)
    except Exception as error:
        return repr(error)
    return printed, sorted(scalars.values)


def follow(script):
    source, recording = script.read_text(), script.with_suffix(".opscope")
    gc.collect()
    with opscope.record(recording):
        names, _ = run(source, str(script))
    names.clear()
    findings = json.loads(json.dumps(opscope.load(recording).report()["findings"]))
    advice = [each for each in findings if each["kind"] in ("late_free", "early_alloc", "idle")]
    by_hand = script.with_suffix(".fixed")
    if any(each["edits"] for each in advice) or by_hand.exists():
        before, expected = peak(source), results(source)
        assert not isinstance(expected, str), (script, expected)
    for finding in advice:
        if finding["edits"]:
            finding["edited"] = fixed = edited(source, finding["edits"])
            found = results(fixed)
            finding["error"] = found if isinstance(found, str) else found != expected
            finding["saved"] = None if finding["error"] else before - peak(fixed)
        elif by_hand.exists():
            finding["saved"] = before - peak(by_hand.read_text())
    return advice


def main(folder):
    torch.optim.SGD([torch.zeros(1)]).step()  # imports much, and leaves cycles behind
    gc.collect()
    gc.freeze()
    print(json.dumps({script.stem: follow(script) for script in sorted(folder.glob("*.py"))}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
