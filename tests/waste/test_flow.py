"""Python itself checks which variables the control flow calls dead."""

import gc
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from opscope.analysis.waste.flow import readers
from opscope.analysis.waste.source import Source
from opscope.trace.model import Note, Trace

NAMES = "abc"
SIMPLE = [
    *["{x} = new()"] * 6,
    "see({x})",
    "{x} += 1",
    "{x} = {y}",
    "see([{x} for {y} in (1, 2)])",
    "may_raise()",
    "helper()",
    "if coin(): return",
]
RARE = ["later.append(lambda: see({x}))", "see(locals()['{x}'])", "later.append(helper)"]
COMPOUND = [
    ["if coin():"],
    ["if coin():", "else:"],
    ["while coin():"],
    ["for {x} in range(coin() * 2):", "else:"],
    ["try:", "except KeyError:"],
    ["try:", "finally:"],
    ["try:", "except KeyError:", "else:", "finally:"],
    ["with suppress(KeyError):"],
]


def block(rng, depth, in_loop):
    for _ in range(rng.randint(1, 4)):
        names = {"x": rng.choice(NAMES), "y": rng.choice(NAMES)}
        if depth < 4 and rng.random() < 0.35:
            for header in rng.choice(COMPOUND):
                yield "    " * depth + header.format(**names)
                loop = header.startswith(("for", "while"))
                yield from block(rng, depth + 1, in_loop or loop)
        else:
            jumps = ["if coin(): break", "if coin(): continue"] * in_loop
            line = rng.choice(RARE if rng.random() < 0.02 else SIMPLE + jumps)
            yield "    " * depth + line.format(**names)


def observed(lines, seed):
    rng, seen, later = random.Random(seed), [], []

    def may_raise():
        if rng.random() < 0.3:
            raise KeyError

    names = {"coin": lambda: rng.random() < 0.5, "new": rng.random, "see": seen.append}
    names |= {"later": later, "may_raise": may_raise, "suppress": suppress}
    exec("\n".join(lines), names)
    with suppress(KeyError):
        names["main"](1, 2, 3)
    for callback in later:
        callback()
    return seen


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_overwriting_a_dead_variable_changes_nothing():
    dead = live = 0
    for seed in range(60):
        rng = random.Random(seed)
        lines = ["def main(a, b, c):", "    def helper(): see(a)", *block(rng, 1, False)]
        lines += ["    see(b)"]
        note = Note("source", 0, 0, {"file": "f.py", "text": "\n".join(lines)})
        (scope,) = Source(Trace("opscope", notes=[note])).module("f.py").children
        changed = list(lines)
        for statement in sorted(scope.statements, key=lambda s: (-s.span[-1], s.span[0])):
            for name in NAMES if not statement.inline else ():
                if readers(statement.end, name) or scope.is_captured(name):
                    live += 1
                    continue
                dead += 1
                changed.insert(
                    statement.span[-1], " " * statement.node.col_offset + f"{name} = None"
                )
        for run in range(10):
            assert observed(changed, run) == observed(lines, run), "\n".join(changed)
    assert min(dead, live) > 400


def test_sources_are_parsed_on_several_threads_as_a_dask_worker_does():
    note = Note("source", 0, 0, {"file": "f.py", "text": "x = f(y)\n" * 1000})

    def parse(depth):
        """The race in Python's parser shows between threads whose stacks differ in depth."""
        return parse(depth - 1) if depth else Source(Trace("opscope", notes=[note])).module("f.py")

    def switch_threads(phase, info):
        time.sleep(0.001)

    gc.callbacks.append(switch_threads)
    try:
        with ThreadPoolExecutor(2) as pool:
            modules = list(pool.map(parse, range(4)))
    finally:
        gc.callbacks.remove(switch_threads)
    assert [len(module.statements) for module in modules] == [1000] * 4
