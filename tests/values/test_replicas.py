"""Shared parameters that stop agreeing are an error, and parameters of a rank's own are not."""

import json
from pathlib import Path

import pytest
from support import cli_here, line_of, python

import opscope

PROGRAMS = Path(__file__).with_name("replicas.py")

# The comment on the line to blame, the step, and the rank.
DRIFTING = {
    "bypasses_the_wrapper": ("update", 0, 1),
    "clips_on_one_rank": ("update", 5, 1),
    "decays_on_one_rank": ("decay", 4, 0),
}
QUIET = ["healthy", "own_head", "local_steps", "without_values", "scales_data_on_one_rank"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    python(PROGRAMS, *DRIFTING, *QUIET, cwd=folder, timeout=600)
    return folder


@pytest.fixture(scope="module")
def drifts(folder):
    def find(name):
        report = opscope.load(folder / name).report()
        assert len(report.ranks) == 2 and "replica_drift" not in report.not_analysed
        return [finding for finding in report.findings if finding.kind == "replica_drift"]

    return find


@pytest.mark.parametrize("name", DRIFTING)
def test_drift_is_named_where_it_began(drifts, name):
    (found,) = drifts(name)
    line = PROGRAMS.read_text().splitlines()[found.location.line - 1]
    assert (line.rpartition("# ")[2], found.evidence["step"], found.rank) == DRIFTING[name]
    assert found.severity == "error"


@pytest.mark.parametrize("name", QUIET)
def test_no_drift_is_reported_where_ranks_may_differ(drifts, name):
    assert drifts(name) == []


@pytest.mark.parametrize(
    ("name", "line", "step"),
    [("scales_data_on_one_rank", "# scale", 0), ("clips_on_one_rank", "clip_grad_norm_", 5)],
)
def test_diff_names_the_rank_that_made_a_difference(folder, name, line, step):
    """In the second, rank 1 also starts from other weights, which the broadcast overwrites."""
    output = cli_here("diff", folder / "healthy", folder / name, "--json").stdout
    found = json.loads(output)["divergence"]
    assert (found["rank"], found["step"]) == (1, step)
    assert found["location"]["line"] == line_of(PROGRAMS.read_text(), line)
