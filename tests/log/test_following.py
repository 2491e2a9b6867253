"""The follower against logs written word by word, as threads that race with it would."""

import random

import pytest
from log.handwritten import Log

from opscope.analysis.status import process_status
from opscope.cli.main import main
from opscope.log import contract
from opscope.log.codes import Origin
from opscope.log.contract import Kind
from opscope.log.reader import read, words
from opscope.log.reader.follow import Follower


@pytest.fixture
def log(tmp_path, request):
    return Log(tmp_path, lambda file: request.addfinalizer(file.close) or file)


def levels(trace):
    devices = process_status(trace).devices
    return {"cpu": 0, "cuda:0": 0} | {name: memory.allocated for name, memory in devices.items()}


@pytest.mark.parametrize("seed", range(6))
def test_the_level_is_right_whenever_it_looks(log, seed, monkeypatch):
    chance, follower, shown = random.Random(seed), Follower(log.folder), [None]
    monkeypatch.setattr(words, "BATCH_WORDS", chance.choice([61, 700, 4096]))

    def look():
        shown[0] = follower.poll(limit=50) or shown[0]
        assert levels(shown[0]) == log.levels()
        assert not shown[0].caveats
        assert len(shown[0].blocks) < len(log.live) + 300

    for _ in range(1500):
        thread = chance.choice([1, 1, 1, 2, 2, 3, chance.randrange(4, 12)])
        if log.live and chance.random() < 0.48:
            log.free(thread, chance.choice(list(log.live)))
        else:
            midway = look if chance.random() < 0.017 else lambda: None
            log.alloc(thread, chance.randrange(1, 9999), chance.randrange(2), midway=midway)
        if chance.random() < 0.0025 * seed:
            log.rotate()
    look()
    assert levels(read(log.folder)) == log.levels()


def test_it_starts_late_and_decodes_each_word_once(log, monkeypatch):
    monkeypatch.setattr("opscope.log.reader.follow._HISTORY_BYTES", 0)
    counts, original = [], words.batches

    def counted(stretches):
        counts.extend(map(len, stretches))
        return original(stretches)

    monkeypatch.setattr(words, "batches", counted)
    for number in range(6000):
        log.alloc(1, 8)
        if number == 3999:
            log.rotate()
    follower = Follower(log.folder)
    assert levels(follower.poll())["cpu"] == 8 * 6000
    assert 4 * 2000 < sum(counts) < log.size
    assert follower.poll() is None
    counts.clear()
    log.alloc(1, 100)
    assert levels(follower.poll())["cpu"] == 8 * 6000 + 100
    assert 4 <= sum(counts) <= 5


def test_an_appended_allocation_waits_for_its_device(log):
    log.alloc(1, 100, device=1)
    follower, end = Follower(log.folder), 8 * log.places[1]
    whole = (log.folder / "events.1").read_bytes()[:end]
    for size in range(end + 1):
        (log.folder / "events.1").write_bytes(whole[:size])
        if trace := follower.poll():
            assert levels(trace) == {"cpu": 0, "cuda:0": 100 * (size == end)}
    assert trace


def test_an_operator_is_in_flight_until_its_end_in_any_chunk(log):
    def in_flight():
        return [a.name for a in process_status(follower.poll(20)).activities if a.in_flight]

    follower = Follower(log.folder)
    log.write(1, Kind.BEGIN, 1 << 24)
    for _ in range(200):
        log.write(2, Kind.BEGIN, 1 << 24)
        log.alloc(1, 8)
        log.write(2, Kind.END, 0)
    assert in_flight() == ["aten::mm"]
    log.write(1, Kind.END, 0)
    assert in_flight() == []


def test_a_device_shows_what_is_reserved_and_a_rate_where_there_are_no_steps(log, capsys):
    segment = Kind.DETAIL << 56 | Origin.SEGMENT << 8 | 1
    log.write(1, Kind.ALLOC, 2**30, Kind.MORE << 56 | 64, segment, before=[Kind.SERIAL << 56 | 999])
    for _ in range(240):
        log.now += 10**8 - 1000
        log.alloc(1, 2**20, device=1)
    assert main(["top", str(log.folder), "--once"]) == 0
    frame = " ".join(capsys.readouterr().out.split())
    assert "pid 1 - cuda:0 240.0 MiB 1.0 GiB 240.0 MiB +10.0 MiB/s" in frame


@pytest.mark.parametrize("name", ["events.1", contract.DEFINITIONS, contract.STEPS, contract.META])
def test_a_damaged_log_gives_a_frame_or_one_line(log, name, capsys):
    for size in range(1, 200):
        log.alloc(size % 3 + 1, size, device=size % 2)
    (log.folder / contract.STATE).unlink()
    chance, file = random.Random(0), log.folder / name
    sound = file.read_bytes() or contract.STEP_ROW.pack(log.now, 0, 8, 8, -1, 0, 0) * 5
    for _ in range(25):
        data = bytearray(sound[: chance.choice([None, chance.randrange(1, len(sound))])])
        for _ in range(len(data) // 50 + 1):
            data[chance.randrange(len(data))] = chance.randrange(256)
        file.write_bytes(data)
        status, (out, err) = main(["top", str(log.folder)]), capsys.readouterr()
        assert (status, "died after" in out, err.count("\n")) in ((0, True, 0), (2, False, 1))
