import gzip
import json
import random

import pytest

from opscope.common.errors import OpscopeError
from opscope.formats import chrome_trace, files
from opscope.formats.chrome_trace import ChromeTrace, Event

NAMES = ["plain", '}, {"ph": "X"}]', "ends in \\", '"traceEvents": [', "算子", "tab\t"]
EVENTS = [
    {"ph": "X", "name": NAMES[n % 6], "ts": n + 0.125, "args": {"dims": [{"a": []}, {"b": -1e-3}]}}
    for n in range(30)
]
DOCUMENT = {
    "note": {"traceEvents": [1]},
    "traceEvents": EVENTS,
    "deviceProperties": [{"id": 0}, {"id": 1, "on": True}],
}


def read(folder, content):
    path = folder / "trace"
    path.write_bytes(content)
    file = ChromeTrace(path)
    events = [event for batch in file.batches(Event) for event in batch]
    return file, [e.name for e in events], file.nanoseconds([e.ts for e in events]).tolist()


@pytest.mark.parametrize("batch_bytes", [7, 100, 1000, 2**20])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_batches_of_any_size_give_every_event(tmp_path, monkeypatch, batch_bytes, encoding):
    monkeypatch.setattr(chrome_trace, "BATCH_BYTES", batch_bytes)
    for document in (DOCUMENT, EVENTS):
        content = ("\n " + json.dumps(document, ensure_ascii=False)).encode(encoding)
        for packed in (content, gzip.compress(content)):
            file, names, times = read(tmp_path, packed)
            assert chrome_trace.opening_text(file.path)
            assert names == [event["name"] for event in EVENTS]
            assert times == [n * 1000 + 125 for n in range(30)]
            assert file.complete is True
            keys = {"note", "deviceProperties"} if document is DOCUMENT else set()
            assert set(file.metadata) == keys


def test_every_truncation_gives_the_whole_events_before_it(tmp_path):
    text = json.dumps(DOCUMENT | {"traceEvents": EVENTS[:6]})
    ends = [text.index(json.dumps(event)) + len(json.dumps(event)) for event in EVENTS[:6]]
    for cut in range(text.index('[{"ph"') + 1, len(text)):
        file, names, _ = read(tmp_path, text[:cut].encode() + b"\0" * (cut % 2))
        assert names == NAMES[: sum(end <= cut for end in ends)]
        assert not file.complete


def test_a_cut_gzip_gives_its_start(tmp_path):
    file, names, _ = read(tmp_path, gzip.compress(json.dumps(EVENTS).encode())[:-40])
    assert not file.complete
    assert 0 < len(names) < len(EVENTS)


def test_times_are_exact(tmp_path):
    rng = random.Random(0)
    for largest in (10**6, 2**43 * 1000, 2 * 10**18):
        times = [rng.randrange(largest) for _ in range(300)]
        for quote in ("", '"'):
            events = (f'{{"ts": {quote}{t // 1000}.{t % 1000:03}{quote}}}' for t in times)
            assert read(tmp_path, f"[{','.join(events)},]".encode())[2] == times


def test_what_profilers_get_wrong_is_mended(tmp_path):
    content = b'[{"name": "C:\\Users\\x\t", "args": {"a": inf, "b": -nan, "c": N/A}}]'
    assert read(tmp_path, content)[1] == ["C:\\Users\\x\t"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'[{"ts": "soon"}]', "not a number"),
        (b'[{"ts": 1e30}]', "microseconds"),
        (b'[{"name": "a}, {"name": "b"}]', "malformed"),
        (b'[{"name": "caf\xe9"}]', "save it as UTF-8"),
        (b'[{"name": "a' + bytes(64) + b'z"}, {}]', "malformed"),
        (b'[{"args": {"x": "a' + bytes(64) + b'z"}}, {}]', "malformed"),
        (b'[{"name": 5}]', "Expected `str`"),
        (b'[{"ts": 1}] [{"ts": 2}]', "trailing"),
        (b'{"schemaVersion": 1}', "no traceEvents"),
        (b'[{"args": ' + b"[" * 10**6 + b"]" * 10**6 + b"}, {}]", "nested"),
        (gzip.compress(b"[{}]")[:-8] + bytes(8), "gzip: CRC"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_refused(tmp_path, content, cause):
    with pytest.raises(OpscopeError, match=cause):
        read(tmp_path, content)


def test_limits(tmp_path, monkeypatch):
    path = tmp_path / "bomb.gz"
    path.write_bytes(gzip.compress(b" " * 2**24) * 100)
    with files.Unpacked(path) as file, pytest.raises(OpscopeError, match="500 times"):
        file.read()
    with files.Unpacked(path, 2**20) as file, pytest.raises(OpscopeError, match="limit of 1"):
        file.read()
    path.write_bytes(bytes(101))
    with pytest.raises(OpscopeError, match="limit of 100 B"):
        files.Unpacked(path, 100)
    monkeypatch.setattr(chrome_trace, "MAX_VALUE_BYTES", 2**20)
    with pytest.raises(OpscopeError, match="an event or a header above"):
        read(tmp_path, b'[{"name": "' + b"x" * 2**22 + b'"}]')
