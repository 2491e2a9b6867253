"""Recordings that a release made open whole, with the findings that it reported for them."""

import json
from pathlib import Path

import pytest
from support import cli_here

import opscope

RELEASED = Path(__file__).parent / "recordings"

# Complete, operators, steps and the peak; then each finding's kind, line, rank and bytes.
EXPECTED = {
    "v1_leak_and_waste": (
        (True, 117, 8, 6864908),
        [("leak", 13, None, 2**21), ("late_free", 6, None, 2654200)],
    ),
    "v1_check": ((True, 9, 0, 104), [("nonfinite", 4, None, 0)]),
    "v1_killed": ((False, 2, 0, 2**20), [("crash", 10, None, 2**20)]),
    "v1_rotated": ((True, 1202, 100, 6557600), [("leak", 14, None, 100 * 2**16)]),
    "v2_rotated": ((True, 1107, 60, 34095104), [("leak", 23, None, 60 * 2**18)]),
    "v1_ranks": ((True, 32, 8, 9 * 2**18), [("leak", 12, 1, 2**21)]),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_figures_and_findings(name):
    figures, findings = EXPECTED[name]
    result = opscope.load(RELEASED / name).report()
    peak = result.devices["cpu"].peak_allocated_bytes
    assert (result.source.complete, result.counts.ops, result.counts.steps, peak) == figures
    found = [(f.kind, f.location.line, f.rank, f.bytes) for f in result.findings]
    if name == "v1_ranks":  # the release also advised a `del` that is unsafe on the other rank
        found = found[:1]
    assert found == findings
    assert all(f.holder == "kept[*]" for f in result.findings if f.kind == "leak")
    assert not any("damaged" in caveat for caveat in result.caveats)


def test_values():
    output = cli_here("diff", RELEASED / "v2_a", RELEASED / "v2_b", "--json").stdout
    found = json.loads(output)["divergence"]
    assert (found["location"]["line"], found["step"]) == (21, 0)
    assert found["detail"] == "alpha is -0.1 in A and -0.2 in B"


def test_modules_scopes_labels_and_marks():
    """recordings/README.md has the program, from which these figures follow."""
    trace = opscope.load(RELEASED / "v1")
    result = trace.report()
    assert result.source.complete
    assert result.counts.steps == 8
    assert result.devices["cpu"].by_category["parameter"] == 64 * 64 * 4
    assert result.devices["cpu"].by_category["table"] == 500 * 4
    leak = result.findings[0]
    assert (leak.kind, leak.bytes_per_step) == ("leak", 1024 * 64 * 4)
    assert "kept" in leak.holder
    query = "SELECT line, module, scope, count(*) FROM ops WHERE name = 'aten::linear' GROUP BY ALL"
    assert list(trace.sql(query)) == [(14, "model.0", "forward", 8)]
    assert list(trace.marks["name"]) == ["ready"]
