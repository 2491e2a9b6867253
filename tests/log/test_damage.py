"""A cut or damaged log gives what can be read, or one clear error: never a traceback."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import cli, report

import opscope
from opscope.log.reader import words

RELEASED = Path(__file__).parent / "recordings"


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(RELEASED / "v1", tmp_path / "v1"))


def test_version_1_recording_opens_whole():
    """recordings/README.md has the program, from which these figures follow."""
    result = report(RELEASED / "v1")
    assert result["source"]["complete"]
    assert result["counts"]["steps"] == 8
    assert result["devices"]["cpu"]["by_category"]["parameter"] == 64 * 64 * 4
    assert result["devices"]["cpu"]["by_category"]["table"] == 500 * 4
    leak = result["findings"][0]
    assert (leak["kind"], leak["bytes_per_step"]) == ("leak", 1024 * 64 * 4)
    assert "kept" in leak["holder"]
    trace = opscope.load(RELEASED / "v1")
    query = "SELECT line, module, scope, count(*) FROM ops WHERE name = 'aten::linear' GROUP BY ALL"
    assert list(trace.sql(query)) == [(14, "0", "forward", 8)]
    assert list(trace.marks["name"]) == ["ready"]


@pytest.mark.parametrize("batch", [8, 61, 509])
def test_result_does_not_depend_on_where_batches_end(monkeypatch, batch):
    def tables():
        trace = opscope.load(RELEASED / "v1")
        return [list(getattr(trace, name)) for name in ("ops", "accesses", "blocks", "marks")]

    expected = tables()
    monkeypatch.setattr(words, "BATCH_WORDS", batch)
    assert tables() == expected


def test_newer_version_is_refused_naming_both(copy):
    (copy / "recording.json").write_text(json.dumps({"format": "opscope", "version": 99}))
    message = cli("report", copy, status=2).stderr
    assert "version 99" in message
    assert "version 2" in message
    (copy / "recording.json").write_text(json.dumps({"format": "opscope"}))
    assert "damaged" in cli("report", copy, status=2).stderr


def test_cut_events_are_a_prefix_marked_incomplete(copy):
    whole = list(opscope.load(copy).sql("SELECT name, begin_ns FROM ops ORDER BY id"))
    (events,) = copy.glob("*/events.1")
    data, rng = events.read_bytes(), random.Random(0)
    for length in [0, 7, *(rng.randrange(len(data)) for _ in range(10))]:
        events.write_bytes(data[:length])
        trace = opscope.load(copy)
        kept = list(trace.sql("SELECT name, begin_ns FROM ops ORDER BY id"))
        assert kept == whole[: len(kept)]
        assert not trace.report().source.complete


def mutate(data, rng):
    choice = rng.random()
    if choice < 0.2:
        return data[: rng.randrange(len(data))]
    if choice < 0.3:
        return np.random.default_rng(rng.randrange(2**32)).bytes(len(data))
    changed = bytearray(data)
    for _ in range(rng.choice([1, 1, 5, 50])):
        at = rng.randrange(len(changed))
        changed[at] = rng.choice([changed[at] ^ 1 << rng.randrange(8), rng.randrange(256)])
    return bytes(changed)


@pytest.mark.parametrize("seed", range(4))
def test_mutated_log_gives_a_consistent_report_or_one_error(copy, seed):
    rng = random.Random(seed)
    files = sorted(file for file in copy.rglob("*") if file.is_file())
    files += [file for file in files if file.name in ("events.1", "definitions")] * 3
    opened = 0
    for _ in range(75):
        file = rng.choice(files)
        original = file.read_bytes()
        file.unlink()
        if rng.random() > 0.05:
            file.write_bytes(mutate(original, rng))
        try:
            result = opscope.load(copy).report()
        except opscope.OpscopeError as error:
            assert "\n" not in str(error)
        else:
            opened += 1
            assert str(copy) in repr(result).replace("\n", "")
            for device in result.devices.values():
                assert sum(device.by_category.values()) == device.peak_allocated_bytes
        file.write_bytes(original)
    assert opened > 40
