"""Cutting a trace down must leave every figure exact. The answers here are by brute force."""

import numpy as np
import pytest

from opscope.analysis.overview.bands import BANDS, groupings, peak_divisions
from opscope.analysis.overview.build import activity
from opscope.analysis.overview.memory import uses_of
from opscope.analysis.overview.selection import every_moment, select
from opscope.analysis.results import Device
from opscope.log.codes import Role
from opscope.trace import model
from opscope.trace.sites import Site


def cut(trace, limit, pinned=()):
    everything = every_moment(trace, "cuda:0", trace.span()[1])
    return select(trace, "cuda:0", everything, np.array(pinned, int), limit)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("limit", [40, 300, 5000])
def test_each_origin_adds_up_at_every_moment_that_is_kept(random_trace, seed, limit):
    trace = random_trace(seed, 1500)
    blocks, pinned = trace.blocks, np.argsort(trace.blocks.size)[:5]
    moments, spans = cut(trace, limit, pinned)

    listed = spans.block[spans.summed == 0]
    assert len(set(listed)) == len(listed) == min(limit, 1500)
    assert set(pinned) <= set(listed)
    events = np.concatenate([blocks.alloc_ns, blocks.free_ns[blocks.free_ns != model.NEVER]])
    levels = (
        (blocks.alloc_ns <= events[:, None]) & (events[:, None] < blocks.free_ns)
    ) @ blocks.size
    assert moments.allocated.max() == levels.max()

    origin = blocks.site * 100 + blocks.category
    for moment, time in enumerate(moments.times):
        live = (blocks.alloc_ns <= time) & (time < blocks.free_ns)
        shown = spans.take((spans.first <= moment) & (moment < spans.last))
        assert moments.allocated[moment] == blocks.size[live].sum()
        assert np.maximum(shown.summed, 1).sum() == live.sum()
        expected = np.bincount(origin[live], blocks.size[live], 1300)
        assert (np.bincount(origin[shown.block], shown.size, 1300) == expected).all()


def test_a_large_trace_keeps_full_detail_around_its_peak(random_trace):
    moments, spans = cut(random_trace(0, 50_000), 2000)
    assert len(moments) < 3000
    assert len(spans) <= 6000
    peak = moments.allocated.argmax()
    assert (np.diff(moments.order[peak - 50 : peak + 50]) == 1).all()


def test_many_modules_become_a_few_bands_that_cover_the_memory():
    trace = model.Trace("test")
    names = [f"layers.{n}.{part}" for n in range(40) for part in ("attn", "mlp", "norm")]
    sites = [trace.sites.add(Site(module=name)) for name in names]
    trace.blocks = model.Blocks(
        size=[100] * len(sites), device=trace.strings.add("cuda:0"), site=sites
    )
    (bands,) = groupings(trace, *cut(trace, 1000), np.arange(len(sites)))
    assert sorted(bands.labels) == ["layers.*.attn", "layers.*.mlp", "layers.*.norm"]
    assert len(bands.labels) <= BANDS
    peak = Device(peak_allocated_bytes=12_000, by_module=dict.fromkeys(names, 100))
    rows = {row.label: row.bytes for row in peak_divisions(peak, 6)["module"]}
    assert rows == dict.fromkeys(bands.labels, 4000)
    peak.by_module |= {"layers.7.mlp": 20_000, "head.0": 50, "head.2": 60}
    rows = {row.label: row.bytes for row in peak_divisions(peak, 6)["module"]}
    assert (rows["layers.7.mlp"], rows["layers.*.mlp"], rows["head.0"]) == (20_000, 3900, 50)


def test_a_much_used_block_keeps_its_first_and_last_uses():
    trace = model.Trace("test")
    trace.blocks = model.Blocks(size=[8, 8, 8])
    roles = [Role.VIEW, *[Role.READ] * 99, Role.OUTPUT, Role.READ]
    trace.accesses = model.Accesses(range(102), [2] * 100 + [0, -1], roles)
    tensors, accesses = uses_of(trace, np.array([2, -1, 0]), limit=7)
    assert tensors.uses.tolist() == [99, 0, 1]
    assert tensors.uses_shown.tolist() == [6, 0, 1]
    assert accesses.op.tolist() == [1, 2, 3, 97, 98, 99, 100]


def test_kernels_side_by_side_are_busy_time_only_once():
    trace = model.Trace("test")
    times = np.array([[0, 10_000, 150_000], [50_000, 40_000, 200_000]]) + 2**60
    trace.kernels = model.Kernels(*times, device=trace.strings.add("npu:0"))
    busy = activity(trace, "npu:0").busy["compute"]
    assert busy.tolist() == [100] * 500 + [0] * 1000 + [100] * 500
