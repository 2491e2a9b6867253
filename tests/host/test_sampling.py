"""The samples, and the `host` key that is made of them."""

import json
import os
import random
import shutil
from collections import deque

import pytest
from host.programs import mock_cgroup, output_of, record_all
from support import cli_here, run_program

import opscope
from opscope.capture import lifecycle
from opscope.capture.host import system
from opscope.capture.host.samples import SampleFile
from opscope.log import host
from opscope.log.reader.host import read_host_memory

MIB = 2**20

KINDS = """
import ctypes, mmap, tempfile
import numpy as np, psutil, torch

MIB = 2**20
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
libc.free.argtypes = [ctypes.c_void_p]

def touched(size):
    address = libc.malloc(size)
    ctypes.memset(address, 1, size)
    return address

tensor = torch.ones(60 * MIB // 4)
array = np.ones(80 * MIB // 8)
over_the_array = torch.from_numpy(array).sum()
text = "x" * (40 * MIB)
native = touched(100 * MIB)
file = tempfile.TemporaryFile()
file.truncate(120 * MIB)
mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
sum(mapped[::4096])
chunks = [touched(2**15) for _ in range(1920)]
for chunk in chunks[::2]:
    libc.free(chunk)
print(psutil.Process().memory_info().rss)
"""

PROGRAMS = {
    "nothing": "import torch\nx = torch.ones(4)",
    "kinds": KINDS,
    "passing_peak": """
        import resource, torch
        size = len(b"x" * (300 * 2**20))
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    """,
    "workers": """
        import numpy as np, torch

        class Padded(torch.utils.data.Dataset):
            def __len__(self):
                return 40
            def __getitem__(self, index):
                if not hasattr(self, "table"):
                    self.table = np.ones(50 * 2**20, np.uint8)
                return torch.ones(4)

        for batch in torch.utils.data.DataLoader(Padded(), num_workers=2):
            pass
    """,
    "undisturbed": """
        import os, signal, threading, tracemalloc
        import numpy as np, torch
        from numpy._core.multiarray import get_handler_name

        tracemalloc.start()
        arrays = [np.ones(2**18) + torch.ones(1).item() for _ in range(12)]
        traced = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        timers = [signal.getitimer(timer) for timer in (signal.ITIMER_REAL, signal.ITIMER_PROF)]
        print(len(os.listdir("/proc/self/task")), timers, get_handler_name(arrays[0]), traced >> 22)
    """,
}


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampling")
    cgroup = mock_cgroup(folder / "cgroup", limit=3 * 2**30, used=2**30, cache=2**29)
    return record_all(folder, PROGRAMS, env={**os.environ, system.CGROUP_VARIABLE: str(cgroup)})


def host_of(recording):
    found = json.loads(cli_here("report", recording, "--json").stdout)["host"]
    assert sum(found["by_kind"].values()) == found["peak_resident_bytes"] == max(found["timeline"])
    return found


def test_the_peak_is_divided_by_kind(recordings):
    found, base = host_of(recordings["kinds"]), host_of(recordings["nothing"])["by_kind"]
    resident = int(output_of(recordings["kinds"]))
    assert found["peak_resident_bytes"] == pytest.approx(resident, abs=4 * MIB)
    added = {kind: (size - base[kind]) / MIB for kind, size in found["by_kind"].items()}
    expected = {"tensors": 60, "numpy": 80, "python": 40, "native": 130, "malloc_free": 30}
    assert {kind: added[kind] for kind in expected} == pytest.approx(expected, abs=6)
    assert added["mapped_files"] + added["shared"] == pytest.approx(120, abs=15)


def test_a_peak_between_two_samples_is_not_missed(recordings):
    peak = int(output_of(recordings["passing_peak"]))
    found = host_of(recordings["passing_peak"])
    assert found["peak_resident_bytes"] == pytest.approx(peak, abs=4 * MIB)
    assert found["final_resident_bytes"] < peak - 250 * MIB


def test_workers_add_their_own_pages_and_not_their_parents(recordings):
    found, alone = host_of(recordings["workers"]), host_of(recordings["nothing"])
    assert found["by_kind"]["numpy"] == pytest.approx(100 * MIB, abs=2 * MIB)
    assert found["peak_resident_bytes"] - alone["peak_resident_bytes"] < 190 * MIB


def test_the_cgroup_is_in_the_report_and_in_sql(recordings):
    found = host_of(recordings["kinds"])
    assert (found["limit_bytes"], found["peak_cgroup_bytes"]) == (3 * 2**30, 2**30)
    query = "SELECT max(numpy) >> 20 AS numpy, min(cgroup_limit) AS cap FROM host_memory"
    rows = json.loads(cli_here("sql", recordings["kinds"], query, "--json").stdout)
    assert rows == [{"numpy": 80, "cap": 3 * 2**30}]


def test_sampling_adds_no_thread_or_timer_and_leaves_tracemalloc_alone(recordings):
    assert (
        output_of(recordings["undisturbed"]) == "1 [(0.0, 0.0), (0.0, 0.0)] default_allocator 6\n"
    )


def test_a_damaged_sample_is_left_out_and_noticed(recordings, tmp_path):
    copy = shutil.copytree(recordings["kinds"], tmp_path / "copy")
    (file,) = copy.glob(f"*/{host.OWN_SAMPLES}")
    data = bytearray(file.read_bytes())
    file.write_bytes(data[:-5])
    samples, intact = read_host_memory(file.parent)
    assert intact and len(samples) == len(data) // host.ROW.size - 1
    data[host.ROW.size + 14] ^= 0x40
    file.write_bytes(data)
    result = json.loads(cli_here("report", copy, "--json").stdout)
    assert not result["source"]["complete"]
    assert result["host"]["peak_resident_bytes"] < 2**31


def test_a_process_is_sampled_in_one_long_call_up_to_its_death(tmp_path):
    source = """
        import ctypes, os, pathlib, time
        import torch

        os.closerange(3, 256)
        mine = [open(f"mine-{number}", "w") for number in range(8)]
        kept = torch.ones(2**20)

        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        ctypes.memset(libc.malloc(400 * 2**20), 1, 400 * 2**20)
        def written():
            return sum(file.stat().st_size for file in pathlib.Path().glob("*/*/host-timer"))
        before = written()
        while written() <= before + 200:
            ctypes.memset(libc.malloc(2**20), 1, 2**20)
            time.sleep(0.05)
        pathlib.Path("events").write_text("oom_kill 1")
        os.replace("events", "cgroup/memory.events")
        os.kill(os.getpid(), 9)
    """
    cgroup = mock_cgroup(tmp_path / "cgroup")
    environment = {**os.environ, system.CGROUP_VARIABLE: str(cgroup)}
    recording, done = run_program(
        tmp_path, source, "--level", "memory", status=137, cwd=tmp_path, env=environment
    )
    assert not any(file.read_bytes() for file in tmp_path.glob("mine-*"))
    assert "the OOM killer struck" in " ".join(done.stderr.split())
    assert 400 * MIB < host_of(recording)["by_kind"]["unknown"] < 600 * MIB


@pytest.mark.parametrize("version", [1, 2])
def test_the_tightest_limit_above_the_process_binds(tmp_path, monkeypatch, version):
    job = mock_cgroup(tmp_path / "job", version, limit=900, used=700, cache=150, oom_kills=2)
    mock_cgroup(job / "step", version, limit=5000, used=600)
    task = mock_cgroup(job / "step" / "task", version, limit=None, used=500)
    monkeypatch.setenv(system.CGROUP_VARIABLE, str(task))
    found = system.limits(system.find_cgroup())
    assert (found["cgroup_limit"], found["cgroup_used"], found["oom_kills"]) == (900, 700, 2)
    assert system.limits(str(task))["cgroup_limit"] == -1


def test_the_file_stays_small_and_keeps_the_whole_run_with_its_peak(tmp_path):
    rng = random.Random(0)
    samples = [host.Sample(10 * n + 1, rng.randrange(10**6), 0, 0) for n in range(20_000)]
    file = SampleFile(tmp_path / host.OWN_SAMPLES, 2**20)
    for sample in samples:
        file.append(sample)
    file.close()
    kept, intact = read_host_memory(tmp_path)
    assert intact and (tmp_path / host.OWN_SAMPLES).stat().st_size <= 2**20 // 64
    assert kept.anonymous.max() == max(sample.anonymous for sample in samples)
    assert (kept.time_ns[0], kept.time_ns[-1]) == (1, samples[-1].time_ns)
    assert len(set(kept.time_ns * 4 // 200_000)) == 4


def test_a_frozen_set_at_an_earlier_ones_address_has_not_grown(tmp_path):
    with opscope.record(tmp_path / "run", engine="native"):
        take_census = lifecycle.current.engine.take_census
        frozen, growing = [frozenset([n]) for n in range(100)], {0}
        addresses = set(map(id, frozen))
        take_census([*frozen, growing], deque)
        frozen.clear()
        frozen = [frozenset([n, -1]) for n in range(100)]
        growing.add(1)
        longer, _ = take_census([*frozen, growing], deque)
    assert addresses & set(map(id, frozen))
    assert longer == [(growing, 2, 1)]
