"""Where `--html` and `--csv` will and will not write."""

import json

import pytest
from support import cli_here


@pytest.fixture
def profile(tmp_path):
    event = {"ph": "X", "cat": "cpu_op", "name": "aten::add", "pid": 1, "tid": 1, "ts": 5, "dur": 2}
    file = tmp_path / "traces" / "trace.json"
    file.parent.mkdir()
    file.write_text(json.dumps({"schemaVersion": 1, "traceEvents": [event]}))
    (tmp_path / "link.html").symlink_to(file)
    return file


@pytest.mark.parametrize(
    ("command", "output", "why"),
    [
        ("report traces/trace.json --html", "traces/trace.json", "is the input"),
        ("report traces/trace.json --html", "link.html", "is the input"),
        ("report traces --html", "link.html", "is part of the input"),
        ("report traces --html", "traces", "is a folder"),
        ("report traces --html", "missing/page.html", "is not a folder"),
        ("report traces --html", "x" * 300, "too long"),
        ("diff traces/trace.json traces/trace.json --html", "link.html", "is the input"),
        ("diff traces/trace.json traces/trace.json --csv", "traces/trace.json", "is the input"),
    ],
)
def test_a_bad_output_is_one_line_and_spares_the_input(profile, tmp_path, command, output, why):
    before = profile.read_bytes()
    done = cli_here(*command.split(), output, status=2, cwd=tmp_path)
    (line,) = done.stderr.splitlines()
    assert why in line
    assert profile.read_bytes() == before


def test_a_page_can_be_written_again_beside_its_input_and_with_json(profile):
    page = profile.parent / "report.html"
    page.write_text("old")
    done = cli_here("report", profile.parent, "--html", page, "--json")
    assert json.loads(done.stdout)["counts"]["ops"] == 1
    assert page.read_text().startswith("<!doctype html>")
