import json
import shutil
import subprocess
from pathlib import Path

import pytest
import support

from opscope.capture.devices import npu


@pytest.fixture
def table(tmp_path, monkeypatch):
    compiler = shutil.which("cc") or pytest.skip("there is no C compiler")

    def read(*flags):
        source, library = Path(__file__).with_name("cann_table.c"), tmp_path / "library.so"
        subprocess.run([compiler, "-shared", "-fPIC", *flags, source, "-o", library], check=True)
        monkeypatch.setattr(npu, "_CANN_LIBRARY", str(library))
        return {row["name"]: row for row in npu.cann_features(expected=True)}

    return read


def test_doctor_negotiates_the_newer_calls_table(table):
    table("-DNEWER", "-DOLDER")
    done = support.cli_here("doctor", "--json")
    rows = json.loads(done.stdout)["features"]
    assert [
        (row["name"], row["version"], row["usable"], row["message"])
        for row in rows
        if row["provider"] == "CANN profiler"
    ] == [
        ("ATTR", "10", True, "newer \ufffd"),
        ("MemoryAccess", "2", False, "newer, and incompatible"),
        ("AICORE_SHAPE", "", False, ""),
    ]
    assert {"CUDA", "Ascend NPU", "other devices"} < {row["provider"] for row in rows}


def test_the_older_call_serves_when_the_newer_is_missing(table):
    row = table("-DOLDER")["ATTR"]
    assert row["usable"] and row["message"] == "older call"


@pytest.mark.parametrize(
    ("flag", "fault", "reason"),
    [
        ("-DNEITHER", "", "no feature table"),
        ("-DNEWER", "fails", "status 200007"),
        ("-DNEWER", "huge", "claims"),
        ("-DNEWER", "null", "not offered"),
    ],
)
def test_a_failure_leaves_the_table_empty(table, monkeypatch, flag, fault, reason):
    monkeypatch.setenv("TABLE", fault)
    rows = table(flag).values()
    assert len(rows) == 3
    assert all(not row["usable"] and reason in row["reason"] for row in rows)


def test_no_cann_is_mentioned_only_where_it_was_expected(monkeypatch, tmp_path):
    monkeypatch.setattr(npu, "_CANN_LIBRARY", str(tmp_path / "absent.so"))
    assert npu.cann_features(expected=False) == []
    assert "set_env.sh" in npu.cann_features(expected=True)[0]["reason"]
