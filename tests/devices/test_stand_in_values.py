"""Fingerprints made on the stand-in device, against those of the CPU's kernel."""

import json

import pytest
from support import cli_here

import opscope

PROGRAM = "npu_values.py"


@pytest.fixture(scope="module")
def recorded(test_device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("values")
    return folder, test_device.run(PROGRAM, folder, status=-9)


def figures(path, columns, role="output"):
    query = f"SELECT {columns} FROM fingerprints WHERE role = '{role}' ORDER BY id"
    return list(opscope.load(path).sql(query))


def diff(folder, a, b, *options):
    return json.loads(cli_here("diff", folder / a, folder / b, "--json", *options).stdout)


def test_every_type_and_layout_gets_the_cpus_fingerprint(recorded):
    folder, facts = recorded
    columns = "hash, nonfinite, norm, mean"
    cpu, npu = (figures(folder / f"tensors on {x}", columns, "read") for x in ("cpu", "npu"))
    assert len(cpu) == facts["tensors"]
    assert [row[:2] for row in npu] == [row[:2] for row in cpu]
    assert [row[2:] for row in npu] == [pytest.approx(row[2:], 1e-5, 1e-6) for row in cpu]


def test_a_run_on_a_device_is_compared_with_one_on_the_cpu(recorded, test_device):
    folder, _ = recorded
    same = diff(folder, "training on cpu", "training on npu")
    assert same["divergence"] is None and same["values"]["compared"] > 60
    found = diff(folder, "training on cpu", "another rate")["divergence"]
    assert (found["cause"], found["step"]) == ("scalar", 2)
    assert found["location"]["line"] == test_device.line(PROGRAM, "# update")


def test_results_peaks_and_other_observers_are_unchanged(recorded):
    folder, facts = recorded
    assert facts["weights on npu"] == facts["weights without values"]
    assert facts["observers"] == facts["observers without values"]
    with_values, without = (
        opscope.load(folder / name).report().devices["npu:0"]
        for name in ("training on npu", "training without values")
    )
    assert with_values.peak_allocated_bytes == without.peak_allocated_bytes
    assert with_values.peak_reserved_bytes == without.peak_reserved_bytes


def test_the_devices_generator_is_followed(recorded):
    folder, _ = recorded
    assert diff(folder, "seed", "same seed", "--exact")["divergence"] is None
    for other in ("other seed", "extra draw"):
        assert diff(folder, "seed", other)["divergence"]["cause"] == "random"


@pytest.mark.parametrize(("name", "count"), [("streams", 6), ("slow device", 3000)])
def test_late_results_go_to_their_own_operators(recorded, name, count):
    means = [mean for (mean,) in figures(recorded[0] / name, "mean")]
    assert means == pytest.approx(list(range(count)))


def test_a_full_device_goes_without_and_says_so(recorded):
    folder, facts = recorded
    assert facts["sum with no room"] == 200
    assert not opscope.load(folder / "no room").report().findings
    assert any("no room" in caveat for caveat in diff(folder, "room", "no room")["caveats"])


def test_a_kill_loses_only_what_had_not_arrived(recorded):
    assert figures(recorded[0] / "killed", "mean") == [(2,)]
