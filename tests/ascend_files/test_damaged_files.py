"""Files as people really have them: through spreadsheets, cut short or corrupt."""

import gzip
import random
import re
import sqlite3
from contextlib import closing

import pytest
from ascend_files.generated import (
    Profile,
    aten_messages,
    csv_text,
    random_dump,
    write_csv,
    write_tables,
)
from ascend_files.reading import contents, peaks, summary

from opscope.common.errors import OpscopeError
from opscope.formats import delimited
from opscope.formats.registry import read

PROFILE, DUMP = Profile(), random_dump(3, operators=12)
SHEETS = {
    "dump": DUMP.rows(),
    "kernels": PROFILE.kernel_rows(),
    "levels": PROFILE.level_rows(),
    "blocks": PROFILE.block_rows(),
}


def respell(rows, change):
    def cell(value):
        return change(str(value)) if re.fullmatch(r"\d+\.\d+", str(value)) else value

    return [[cell(value) for value in row] for row in rows]


def grouped(number):
    whole, fraction = number.split(".")
    return f"{int(whole):,}".replace(",", ".") + "," + fraction


SAVED_AS = {
    "bom": lambda rows: csv_text(rows).encode("utf-8-sig"),
    "crlf": lambda rows: csv_text(rows).replace("\n", "\r\n").encode(),
    "gzip": lambda rows: gzip.compress(csv_text(rows).encode()),
    "no last line end": lambda rows: csv_text(rows)[:-1].encode(),
    "decimal commas": lambda rows: csv_text(
        respell(rows, lambda n: n.replace(".", ",")), ";"
    ).encode(),
    "digit groups": lambda rows: csv_text(respell(rows, grouped), ";").encode(),
    "case": lambda rows: csv_text([[f" {h.upper()}" for h in rows[0]], *rows[1:]]).encode(),
    "column order": lambda rows: csv_text([row[::-1] for row in rows]).encode(),
    "title, blanks and total": lambda rows: csv_text(
        [["性能, run 3"], [], *rows[:3], [], [""] * len(rows[0]), *rows[3:], ["Total", 1], []]
    ).encode(),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_ROWS", 13)


@pytest.mark.parametrize("sheet", SHEETS)
def test_a_spreadsheets_copy_gives_the_same_trace(tmp_path, sheet):
    clean = contents(write_csv(tmp_path / "file", SHEETS[sheet]))
    assert clean["complete"]
    for way, save in SAVED_AS.items():
        (tmp_path / "file").write_bytes(save(SHEETS[sheet]))
        assert contents(tmp_path / "file") == clean, way


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "gbk", "cp1252"])
def test_a_file_that_is_not_utf8_is_told_how_to_be_saved(tmp_path, encoding):
    text = csv_text(SHEETS["kernels"]) + "# 25 °C\n"
    for name in ("file", "kernel_details.csv"):
        (tmp_path / name).write_bytes(text.encode(encoding, "ignore"))
        with pytest.raises(OpscopeError, match=r"save.* as UTF-8"):
            read(tmp_path / name)


def test_in_a_folder_only_a_profilers_own_file_must_be_utf8(tmp_path):
    write_csv(tmp_path / "kernel_details.csv", SHEETS["kernels"])
    (tmp_path / "notes.csv").write_text("step,loss\n1,0.5\n", "utf-16")
    assert read(tmp_path).complete
    (tmp_path / "memory_record.csv").write_text("Component,Timestamp(us)\n", "utf-16")
    trace = read(tmp_path)
    assert len(trace.kernels) and not trace.complete
    assert "memory_record.csv is cut short, damaged or not saved as UTF-8" in trace.caveats[0]


def test_rows_that_look_cut_or_like_totals_are_kept(tmp_path):
    header = ["Name", "Accelerator Core", "Start Time(us)", "Duration(us)"]
    rows = [["Total", "AI_CORE", 10, 125], ["#add", "AI_CORE", 200, 3], ["Mul", "AI_CORE", 300, 12]]
    (tmp_path / "file").write_text(csv_text([header, *rows]).rstrip())
    result = summary(tmp_path / "file")
    assert (result.counts.kernel_time_ns, result.source.complete) == (140_000, True)


def test_a_number_that_could_be_read_two_ways_is_named(tmp_path):
    header = ["Name", "Accelerator Core", "Start Time(us)", "Duration(us)"]
    rows = [header, ["Add", "AI_CORE", 1695115378713661, "1,234"]]
    (tmp_path / "file").write_text(csv_text(rows, ";"))
    with pytest.raises(OpscopeError, match=r"row 2: Duration\(us\) '1,234' could have decimals"):
        read(tmp_path / "file")
    (tmp_path / "file").write_text(csv_text([*rows, [*rows[1][:3], "0,5"]], ";"))
    assert summary(tmp_path / "file").counts.kernel_time_ns == 1734


@pytest.mark.parametrize(
    ("sheet", "column"), [("dump", 4), ("kernels", 5), ("levels", 1), ("blocks", 2)]
)
def test_rounded_times_keep_the_totals_and_say_so(tmp_path, sheet, column):
    header, *rows = SHEETS[sheet]
    rounded = [[*row[:column], f"{float(row[column]):.5E}", *row[column + 1 :]] for row in rows]
    clean, damaged = (
        write_csv(tmp_path / "a", SHEETS[sheet]),
        write_csv(tmp_path / "b", [header, *rounded]),
    )
    assert summary(damaged).counts == summary(clean).counts
    assert peaks(damaged) == peaks(clean)
    assert "1.76400E+" in summary(damaged).caveats[0]
    assert not read(damaged).timed


@pytest.fixture(params=[*SHEETS, "log", "timeline", "dump database", "profile database"])
def original(request, tmp_path):
    path = tmp_path / "original"
    if request.param in SHEETS:
        write_csv(path, SHEETS[request.param])
    elif request.param == "log":
        path.write_text(
            "".join(aten_messages("add", [(64 * i, 9)], [(64 * i + 64, 9)]) for i in range(1, 9))
        )
    elif request.param == "timeline":
        path.write_text(PROFILE.timeline())
    elif request.param == "dump database":
        write_tables(path, {"memscope_dump": DUMP.rows(as_json=True)})
    else:
        write_tables(path, Profile(operators=40).tables())
    return path


def try_summary(path):
    try:
        return summary(path)
    except OpscopeError as error:
        assert path.name in str(error)
        assert "\n" not in str(error)
        return None


def test_a_cut_file_gives_part_of_the_truth_marked_incomplete(original):
    data, whole, chance, readable = original.read_bytes(), summary(original), random.Random(0), 0
    for size in chance.sample(range(len(data)), 50):
        original.write_bytes(data[:size])
        if not (part := try_summary(original)):
            continue
        readable += 1
        for key in ("kernels", "kernel_time_ns", "allocations", "frees"):
            assert getattr(part.counts, key) <= getattr(whole.counts, key), (size, key)
        assert part.devices.keys() <= whole.devices.keys()
        # A cut that leaves whole rows, or only the last cell short, cannot be seen.
        rest_of_row = data[size:].partition(b"\n")[0]
        between_rows = data[size - 1 : size] == b"\n" or b"," not in rest_of_row
        assert not part.source.complete or (between_rows and data[:6] != b"SQLite"), size
    assert readable > 25


def test_a_corrupt_file_gives_a_result_or_one_line(original):
    data, chance, outcomes = original.read_bytes(), random.Random(1), set()
    pieces = [b"", b"\0", b'"', b",", b"\n", b"-", b"\xff", b"9" * 25, b"e999", b"{", b"]", b"N/A"]
    for _ in range(80):
        damaged = bytearray(data)
        for _ in range(chance.choice((1, 1, 4))):
            at = chance.randrange(len(damaged))
            if data.startswith(b"SQLite") or chance.random() < 0.3:
                damaged[at] = chance.randrange(256)
            else:
                damaged[at : at + chance.choice((0, 1, 9))] = chance.choice(pieces)
        original.write_bytes(damaged)
        outcomes.add(try_summary(original) is None)
    assert False in outcomes


def test_a_database_is_read_with_its_write_ahead_log_and_left_untouched(tmp_path):
    header, *rows = DUMP.rows(as_json=True)
    path = write_tables(tmp_path / "a #1?.db", {"memscope_dump": [header, *rows[:3]]})

    def folder():
        return {file.name: file.stat().st_mtime_ns for file in (tmp_path, *tmp_path.iterdir())}

    with closing(sqlite3.connect(path)) as writer:
        writer.execute("PRAGMA journal_mode = WAL")
        with writer:
            writer.executemany(f"INSERT INTO memscope_dump VALUES ({','.join('?' * 12)})", rows[3:])
        before = folder()
        assert peaks(path) == {"npu:0": DUMP.peak}
        assert folder() == before
    before = folder()
    assert peaks(path) == {"npu:0": DUMP.peak}
    assert folder() == before
