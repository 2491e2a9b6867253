"""Overlap and the scans of strided views, against brute force."""

import itertools
import math
import random

import pytest
import torch

import opscope
from opscope.capture import lifecycle
from opscope.capture.hooks.calls import Layout
from opscope.check import geometry
from opscope.check.contents import Contents
from opscope.check.geometry import Span, first_clash, overlaps, repeats
from opscope.check.tools import tools_of


def random_span(generator, room=120):
    size = generator.choice((1, 2, 4, 4, 4, 8))
    shape = tuple(generator.randint(1, 4) for _ in range(generator.randint(0, 3)))
    strides = tuple(generator.choice((0, 1, 1, 2, 3, 4, 5, 8, 12)) for _ in shape)
    return Span(
        4096 + size * generator.randrange(room // size), Layout("x", size, "cpu", shape, strides)
    )


def addresses(span):
    layout = span.layout
    return [
        span.address + layout.itemsize * sum(map(int.__mul__, index, layout.strides)) + byte
        for index in itertools.product(*map(range, layout.shape))
        for byte in range(layout.itemsize)
    ]


def share(a, b):
    return not set(addresses(a)).isdisjoint(addresses(b))


@pytest.mark.parametrize("solver_work", [100_000, 0])
def test_overlap_is_exact(monkeypatch, solver_work):
    if not solver_work:  # as when NumPy's solver gives up
        monkeypatch.setattr("numpy.shares_memory", lambda *_: (_ for _ in ()).throw(RuntimeError))
    generator, interleaved = random.Random(solver_work), 0
    for _ in range(4000):
        a, b = random_span(generator), random_span(generator)
        assert overlaps(a, b) == share(a, b), (vars(a.layout), vars(b.layout))
        assert repeats(a.layout) == (len(set(addresses(a))) < len(addresses(a)))
        interleaved += 0 < b.address - a.address < a.layout.extent and not share(a, b)
    assert interleaved > 50


@pytest.mark.parametrize("most_pairs", [0, 100])
def test_a_clash_among_many_is_exact(monkeypatch, most_pairs):
    monkeypatch.setattr(geometry, "_MOST_PAIRS", most_pairs)
    generator, outcomes = random.Random(1), []
    for _ in range(600):
        written, read = ([random_span(generator, 900) for _ in range(count)] for count in (3, 5))
        pairs = [*itertools.combinations(written, 2), *itertools.product(written, read)]
        found = first_clash(written, read)
        assert (found is not None) == any(share(*pair) for pair in pairs)
        assert not found or (found[0] in written and found[0] is not found[1] and share(*found))
        outcomes.append(found is None)
    assert 100 < sum(outcomes) < 500


def test_thousands_of_interleaved_tensors_are_not_compared_in_pairs(tmp_path, monkeypatch):
    comparisons = []
    monkeypatch.setattr(geometry, "overlaps", lambda *pair: comparisons.append(pair))
    columns, others = (list(half) for half in torch.zeros(2, 3, 5000).transpose(1, 2))
    with opscope.record(tmp_path, check=["overlap"]):
        torch._foreach_add_(columns, others)
        torch._foreach_add_(columns, columns)
        torch._foreach_sub_(columns, [*others[:-1], columns[1234]])
    (finding,) = [f for f in opscope.load(tmp_path).report().findings if f.kind == "overlap"]
    assert (finding.evidence.written.name, finding.evidence.overlapping.name) == (
        "self[1234]",
        "other[4999]",
    )
    assert len(comparisons) < 5000


@pytest.mark.parametrize("path", ["native", "torch operators"])
def test_scans_see_exactly_the_view(tmp_path, path):
    generator = random.Random(2)
    dtypes = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex128)
    with opscope.record(tmp_path):
        source = tools_of(lifecycle.current).source
        contents = Contents(lifecycle.current, source)
        if path != "native":
            contents._native = None
        for _ in range(150):
            base = torch.randn(5, 6, generator.choice((3, 70, 400))).to(generator.choice(dtypes))
            cuts = [slice(generator.randrange(2), None, generator.choice((1, 1, 2))) for _ in "xyz"]
            view = base[tuple(cuts)].permute(generator.sample(range(3), 3))
            operand = source.describe(view.expand(2, *view.shape))
            real = torch.view_as_real(view) if view.is_complex() else view
            assert contents.extremes(operand) == (real.min().item(), real.max().item())

            digest, kept = contents.digest(operand), view.clone()
            base.add_(1), view.copy_(kept)
            assert contents.digest(operand) == digest
            index = tuple(generator.randrange(size) for size in view.shape)
            view[index] = value = generator.choice((math.inf, -math.inf, math.nan, -math.nan))
            assert contents.digest(operand) != digest
            assert repr(value) in map(repr, contents.extremes(operand))

            assert contents.unwritten(operand) == 0
            contents.poison(operand)
            view[index] = 1
            lost = 0 if view.element_size() >= 4 else 4 + view.numel() // 50
            assert 0 <= view.numel() - 1 - contents.unwritten(operand) <= lost + 3 * bool(lost)
