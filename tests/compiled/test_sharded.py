"""Under FSDP2, categories, advice and checks see each rank's own shards."""

import os
from pathlib import Path

import numpy as np
import pytest
import support

from opscope.analysis.options import Options
from opscope.analysis.summary import summarise
from opscope.api.loading import load_trace

PROGRAM = Path(__file__).with_name("sharded.py")
WEIGHTS = {4 * 64 * 128, 4 * 128 * 2048}
SHARDS = {size // 2 for size in WEIGHTS}


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    support.python(PROGRAM, folder, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    return {name: load_trace(folder / f"{name}0") for name in ("ddp", "fsdp", "nan")}


def sizes(trace, category):
    return set(trace.blocks.size[trace.blocks.category == trace.strings.find(category)].tolist())


def test_shards_gathered_parameters_and_buffers_have_their_categories(traces):
    trace = traces["fsdp"]
    assert sizes(trace, "gathered_parameter") == sizes(trace, "communication") == WEIGHTS
    assert sizes(trace, "gradient") == WEIGHTS | SHARDS
    assert sizes(trace, "optimizer_state") == SHARDS | {4}
    assert summarise(trace, Options()).devices["cpu"].by_category["parameter"] == sum(SHARDS)


@pytest.mark.parametrize("category", ["optimizer_state", "gathered_parameter", "communication"])
def test_what_fsdp_holds_for_a_module_belongs_to_it(traces, category):
    trace = traces["fsdp"]
    blocks = trace.blocks.take(trace.blocks.category == trace.strings.find(category))
    known = blocks.size > 4  # not Adam's count of steps
    if category == "communication":  # the buffers of all-gathers
        copies_out = trace.ops.name == trace.strings.find("fsdp::split_with_sizes_copy")
        serials = trace.blocks.serial[trace.accesses.block[copies_out[trace.accesses.op]]]
        known &= np.isin(blocks.serial, serials)
    rows = zip(blocks.size[known], blocks.module[known], blocks.site[known], strict=True)
    owners = {(size, trace.strings[own] or trace.sites[site].module) for size, own, site in rows}
    share = 2 if category == "optimizer_state" else 1
    layers = enumerate(sorted(WEIGHTS))
    assert owners == {(size // share, f"model.{number}") for number, size in layers}


def test_ddps_buckets_are_communication(traces):
    by_category = summarise(traces["ddp"], Options()).devices["cpu"].by_category
    assert by_category["communication"] == by_category["parameter"] == sum(WEIGHTS)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_same_loop_gets_the_same_advice(traces, strategy):
    report = summarise(traces[strategy], Options())
    (finding,) = report.findings
    assert "`del logits`" in finding.remedy and finding.bytes == 4 * 384 * 2048
    assert "late_free" not in report.not_analysed


def test_a_nan_made_in_a_shard_is_found_at_its_line(traces):
    (finding,) = [f for f in summarise(traces["nan"], Options()).findings if f.severity != "advice"]
    assert finding.kind == "nonfinite" and "reached a parameter" in finding.message
    assert finding.location.line == support.line_of(PROGRAM.read_text(), "div_(0)")
