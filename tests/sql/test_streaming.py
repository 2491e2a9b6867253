"""A long recording's tables are streamed from its log, and equal those of a whole one."""

import gzip
import json

import pyarrow.parquet as pq
import pytest
from support import cli_here, run_program

from opscope.api.loading import load_trace
from opscope.api.tables import tables_of
from opscope.log.reader import process
from opscope.trace.sql import Source, table

PROGRAM = """
    import os, torch

    child = os.fork()
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    kept = []
    for step in range(900 if child else 20):
        model(torch.ones(4, 8)).sum().backward()
        optimizer.step()
        kept = [*kept[-30:], torch.zeros(step + 1)]
    if child:
        os.waitpid(child, 0)
"""


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return run_program(tmp_path_factory.mktemp("long"), PROGRAM, "-q", "--max-size", "2MiB")[0]


@pytest.fixture(autouse=True)
def every_log_is_long(monkeypatch):
    monkeypatch.setattr(process, "FOLD_FROM_BYTES", 0)


@pytest.mark.parametrize("name", ["ops", "accesses", "blocks"])
def test_streamed_rows_are_those_of_the_whole_trace(recording, name):
    streamed, whole = tables_of(load_trace(recording, fold=True)), Source(load_trace(recording))
    assert streamed.batches and len(streamed.trace.ops) < len(whole.trace.ops)
    ours, theirs = (table(source, name).to_pandas() for source in (streamed, whole))
    for column in set(theirs) - {"site_id", "free_site_id", "category"}:
        assert ours[column].astype(str).equals(theirs[column].astype(str)), column
    if name == "blocks":  # a block near the end of a volume is judged without what follows
        assert (ours.category == theirs.category).mean() > 0.99


def test_commands_see_every_operator(recording, tmp_path):
    count = len(load_trace(recording).ops)
    query = "SELECT count(*) AS n FROM ops JOIN frames USING (site_id, file, line) WHERE forward"
    backward = sum(bool(load.node) for load in _sites_of_ops(recording))
    assert json.loads(cli_here("sql", recording, query, "--json").stdout) == [{"n": backward}]
    cli_here("export", recording, "--to", "parquet", "-o", tmp_path)
    assert sorted(pq.read_table(tmp_path / "ops.parquet")["id"].to_pylist()) == list(range(count))


def _sites_of_ops(recording):
    trace = load_trace(recording)
    return [trace.sites[site] for site in trace.ops.site if trace.sites[site].forward]


def test_some_steps_are_exported_whole_and_compressed(recording, tmp_path):
    out = tmp_path / "steps.pftrace"
    cli_here("export", recording, "--to", "perfetto", "--steps", "450-452", "-o", out)
    events = json.loads(gzip.decompress(out.read_bytes()))["traceEvents"]
    steps = [event["name"] for event in events if event.get("cat") == "user_annotation"]
    assert steps == [f"ProfilerStep#{number}" for number in (450, 451, 452)]
    ops = table(Source(load_trace(recording)), "ops").to_pandas()
    assert sum(event.get("cat") == "cpu_op" for event in events) == ops.step.between(450, 452).sum()
    for steps, cause in (("5000", "no step 5000"), ("1,5", "one range")):
        done = cli_here("export", recording, "--to=perfetto", "--steps", steps, "-o", out, status=2)
        assert cause in done.stderr
