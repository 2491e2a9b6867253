"""A damaged log gives what is sound and says what was lost, or one clear error."""

import json
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from support import python, write_program

import opscope
from opscope.cli.main import main
from opscope.log import contract
from opscope.log.reader import read, volumes, words

RELEASED = Path(__file__).parent / "recordings"

PROGRAM = """
    import os, signal, threading
    import opscope, torch
    from opscope.log import contract

    contract.VOLUME_BYTES = 2**15

    def train(steps):
        weights, gathered = torch.ones(4096), []
        idle = threading.Event()
        helper = threading.Thread(target=lambda: (weights.neg(), idle.wait()), daemon=True)
        helper.start()
        for step in range(steps):
            batch = weights * 2
            for _ in range(20):
                batch = batch.neg()
            gathered.append(batch)  # no leak, since all are read below
            if step == 10:
                torch.ones(2**20)
            opscope.step()
        torch.cat(gathered)

    for engine, steps in (("native", 150), ("python", 40)):
        with opscope.record(engine, engine=engine):
            train(steps)
    opscope.start("killed", engine="native")
    train(150)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    python(write_program(folder, PROGRAM), cwd=folder, status=-9)
    return folder


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(RELEASED / "v1", tmp_path / "v1"))


@dataclass
class Figures:
    complete: bool
    caveats: str
    peak: int
    kinds: set
    rest: tuple


def figures(path):
    result = opscope.load(path).report()
    cpu = result.devices.get("cpu")
    if cpu:
        assert sum(cpu.by_category.values()) == cpu.peak_allocated_bytes
    return Figures(
        result.source.complete,
        " ".join(result.caveats),
        cpu.peak_allocated_bytes if cpu else 0,
        {finding.kind for finding in result.findings},
        (result.source, result.counts, result.devices, result.operators, result.findings),
    )


def cut(data, rng):
    length = rng.randrange(len(data))
    return data[: rng.choice([length, length // 4096 * 4096, max(len(data) - 8, 0)])]


def flip(data, rng):
    at = rng.choice([rng.randrange(len(data)), rng.randrange(min(len(data), 16))])
    return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]


def zero_a_page(data, rng):
    at = rng.randrange(len(data)) // 4096 * 4096
    return data[:at] + bytes(len(data[at : at + 4096])) + data[at + 4096 :]


def remove(data, rng):
    return None


def damaged(recording, files, harms, rounds):
    """Harms one file at a time. Gives it with the figures, which are None after a refusal."""
    rng = random.Random(0)
    for _ in range(rounds):
        file = rng.choice(files)
        original = file.read_bytes()
        file.unlink()
        if (data := rng.choice(harms)(original, rng)) is not None:
            file.write_bytes(data)
        try:
            yield file, figures(recording)
        except opscope.OpscopeError as error:
            assert "\n" not in str(error)
            yield file, None
        file.write_bytes(original)


@pytest.mark.parametrize("engine", ["native", "python"])
def test_no_damage_gives_a_wrong_figure_in_a_complete_report(recorded, tmp_path, engine):
    recording = Path(shutil.copytree(recorded / engine, tmp_path / engine))
    sound = figures(recording)
    assert sound.complete and "leak" not in sound.kinds
    files = sorted(file for file in recording.glob("*/*") if file.stat().st_size)
    files = [file for file in files if not file.name.startswith("host")]  # tests/host has those
    assert sum(file.stem == "events" for file in files) > 4
    noticed = 0
    for file, result in damaged(recording, files, [cut, flip, zero_a_page, remove], 100):
        if result and result.complete:
            assert result == sound, file
        elif result:
            noticed += 1
            assert "is damaged" in result.caveats and file.name in result.caveats
            assert result.peak <= sound.peak, file
            assert result.kinds <= sound.kinds, file
    assert noticed > 40


def test_the_peak_and_the_end_outlive_a_lost_volume(recorded, tmp_path):
    recording = Path(shutil.copytree(recorded / "native", tmp_path / "native"))
    sound = opscope.load(recording).report().devices["cpu"]
    next(recording.glob("*/events.3")).unlink()
    result = opscope.load(recording).report()
    cpu = result.devices["cpu"]
    assert cpu.final_allocated_bytes == sound.final_allocated_bytes
    assert [(at.line, at.bytes) for at in cpu.by_line] == [(x.line, x.bytes) for x in sound.by_line]
    (caveat,) = result.caveats
    assert "(events.3 is missing). Left out: the events of its first" in caveat


def test_a_killed_run_is_not_damaged_but_can_be(recorded, tmp_path):
    recording = Path(shutil.copytree(recorded / "killed", tmp_path / "killed"))
    sound = figures(recording)
    assert not sound.complete and "damaged" not in sound.caveats
    assert list(opscope.load(recording).sql("SELECT name FROM ops ORDER BY begin_ns"))[-1] == (
        "aten::cat",
    )
    *files, _ = sorted(recording.glob("*/events.*"), key=lambda file: int(file.suffix[1:]))
    for file, result in damaged(recording, files[1:], [cut, flip, zero_a_page, remove], 25):
        assert result == sound or file.name in result.caveats
        assert result.peak <= sound.peak


def test_both_checksums_agree():
    rng = np.random.default_rng(0)
    for length in (0, 1, 2, 511, 512, 513):
        values = rng.integers(0, 2**64, length, np.uint64)
        assert volumes.checksum(values, 7 << 32) == contract.checksum(values.tolist(), 7 << 32)


@pytest.mark.parametrize("batch", [16, 61, 509])
def test_result_does_not_depend_on_where_batches_end(monkeypatch, batch):
    def tables():
        trace = opscope.load(RELEASED / "v1")
        return [list(getattr(trace, name)) for name in ("ops", "accesses", "blocks", "marks")]

    expected = tables()
    monkeypatch.setattr(words, "BATCH_WORDS", batch)
    assert tables() == expected


def test_newer_version_is_refused_naming_both(copy, capsys):
    (copy / "recording.json").write_text(json.dumps({"format": "opscope", "version": 99}))
    assert main(["report", str(copy)]) == 2
    message = capsys.readouterr().err
    assert "version 99" in message
    assert f"version {contract.VERSION}" in message
    (copy / "recording.json").write_text(json.dumps({"format": "opscope"}))
    assert main(["report", str(copy)]) == 2
    assert "damaged" in capsys.readouterr().err


def test_cut_events_of_format_1_are_a_prefix_marked_incomplete(copy):
    whole = read(copy).ops.begin_ns.tolist()
    (events,) = copy.glob("*/events.1")
    data, rng = events.read_bytes(), random.Random(0)
    for length in [0, 7, *(rng.randrange(len(data)) for _ in range(10))]:
        events.write_bytes(data[:length])
        kept = read(copy).ops.begin_ns.tolist()
        assert kept == whole[: len(kept)]
        assert not figures(copy).complete


def test_a_zeroed_page_shows_in_format_1(tmp_path):
    recording = Path(shutil.copytree(RELEASED / "v1_rotated", tmp_path / "rotated"))
    sound, file = (
        figures(recording),
        max(recording.glob("*/events.*"), key=lambda f: f.stat().st_size),
    )
    with open(file, "r+b") as stream:
        stream.seek(4096)
        stream.write(bytes(4096))
    result = figures(recording)
    assert not result.complete and result.peak <= sound.peak


def scramble(data, rng):
    if rng.random() < 0.15:
        return np.random.default_rng(rng.randrange(2**32)).bytes(len(data))
    changed = bytearray(data)
    for _ in range(rng.choice([1, 5, 50])):
        changed[rng.randrange(len(changed))] = rng.randrange(256)
    return bytes(changed)


def test_format_1_has_no_checksums_but_never_gives_a_traceback(copy):
    files = sorted(file for file in copy.rglob("*") if file.is_file())
    files += [file for file in files if file.name in ("events.1", "definitions")] * 3
    harms = [cut, remove, *[flip, scramble] * 3]
    assert sum(result is not None for _, result in damaged(copy, files, harms, 300)) > 160
