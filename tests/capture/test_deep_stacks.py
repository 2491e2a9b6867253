"""The callers of a deep stack are remembered, and must never be those of another call."""

import random
import sys
import threading

import pytest
import torch

import opscope
from opscope.api.loading import load_trace


def left(path, work):
    return descend(path, work)


def right(path, work):
    return descend(path, work)


def descend(path, work):
    return path[0](path[1:], work) if path else work()


def turns_of(stack):
    return [frame.function for frame in reversed(stack) if frame.function in ("left", "right")]


def turns_by_size(folder):
    trace = load_trace(folder)
    pairs = set(zip(trace.blocks.size.tolist(), trace.blocks.site.tolist(), strict=True))
    return {(size, tuple(turns_of(trace.sites[site].stack))) for size, site in pairs if size > 4000}


def random_paths(seed):
    """They differ only far from the innermost frame, and their frames reuse the same addresses."""
    chance = random.Random(seed)
    return [[*chance.choices([left, right], k=4), *[left] * 26] for _ in range(12)]


def expected(paths):
    return {(4100 + n, tuple(turn.__name__ for turn in path)) for n, path in enumerate(paths)}


@pytest.mark.parametrize("level", ["ops", "memory"])
@pytest.mark.parametrize("on_thread", [False, True])
def test_each_call_has_its_own_callers(tmp_path, level, on_thread):
    paths = random_paths(1)

    def program():
        for number, path in enumerate(paths):

            def work(size=4100 + number):
                for _ in range(1000):
                    torch.empty(size, dtype=torch.uint8)
                assert sys._getframe(20).f_trace_lines is True

            descend(path, work)

    with opscope.record(tmp_path / "run", level):
        if on_thread:
            (thread := threading.Thread(target=program)).start()
            thread.join()
        else:
            program()
    assert {pair for pair in turns_by_size(tmp_path / "run") if pair[1]} == expected(paths)


def test_a_generator_has_the_callers_that_resume_it(tmp_path):
    paths = random_paths(2)

    def nested(depth, size):
        if depth:
            nested(depth - 1, size)
            return
        sys._getframe(30)  # as a warning or a logger would
        for _ in range(1000):
            torch.empty(size, dtype=torch.uint8)

    def generate():
        for number in range(len(paths)):
            yield nested(7 + number % 2 * 10, 4100 + number)

    generator = generate()
    with opscope.record(tmp_path / "run"):
        for path in paths:
            descend(path, lambda: next(generator))
    assert {pair for pair in turns_by_size(tmp_path / "run") if pair[1]} == expected(paths)
