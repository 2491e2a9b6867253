"""Shared parameters that stop agreeing are an error, and parameters of a rank's own are not."""

from pathlib import Path

import pytest
from support import python

import opscope

PROGRAMS = Path(__file__).with_name("replicas.py")

# The comment on the line to blame, the step, and the rank.
DRIFTING = {
    "bypasses_the_wrapper": ("update", 0, 1),
    "clips_on_one_rank": ("update", 5, 1),
    "decays_on_one_rank": ("decay", 4, 0),
}
QUIET = ["healthy", "own_head", "local_steps"]


@pytest.fixture(scope="module")
def drifts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    python(PROGRAMS, *DRIFTING, *QUIET, cwd=folder, timeout=600)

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
