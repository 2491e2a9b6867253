"""`--values` on a GPU. A pretend one computes nothing, so there only what is asked of it counts."""

import json

import pytest
import support

import opscope

PROGRAM = "cuda_values.py"


@pytest.fixture(scope="module")
def recorded(gpu, tmp_path_factory):
    folder = tmp_path_factory.mktemp("values")
    return folder, gpu.run(PROGRAM, folder)


@pytest.fixture(scope="module")
def computed(real_gpu, tmp_path_factory):
    folder = tmp_path_factory.mktemp("values")
    return folder, real_gpu.run(PROGRAM, folder)


def figures(path, columns):
    query = f"SELECT {columns} FROM fingerprints WHERE role = 'read' ORDER BY id"
    return list(opscope.load(path).sql(query))


def diff(folder, a, b):
    return json.loads(support.cli_here("diff", folder / a, folder / b, "--json").stdout)


def test_values_neither_synchronise_nor_change_the_peak(recorded):
    folder, facts = recorded
    assert facts["synchronisations"] == 0
    with_values, without = (
        support.report(folder / name)["devices"]["cuda:0"] for name in ("cuda", "without values")
    )
    for key in ("peak_allocated_bytes", "peak_reserved_bytes"):
        assert with_values[key] == without[key]


def test_a_device_that_gives_wrong_fingerprints_is_not_believed(pretend_gpu, tmp_path):
    source = "import torch; torch.ones(9, device='cuda').sum().item(); print('{}')"
    options = ["--values", "-o", tmp_path / "run"]
    pretend_gpu.run(support.write_program(tmp_path, source), opscope=options)
    assert any("wrong fingerprint" in caveat for caveat in diff(tmp_path, "run", "run")["caveats"])


@pytest.mark.cuda
def test_every_type_gets_the_cpus_fingerprint(computed):
    columns = "hash, nonfinite, norm, mean"
    cpu, cuda = (figures(computed[0] / f"tensors on {x}", columns) for x in ("cpu", "cuda"))
    assert len(cpu) == 10
    assert [row[:2] for row in cuda] == [row[:2] for row in cpu]
    assert [row[2:] for row in cuda] == [pytest.approx(row[2:], 1e-5) for row in cpu]


@pytest.mark.cuda
def test_a_run_on_a_gpu_is_compared_with_one_on_the_cpu(computed, real_gpu):
    same = diff(computed[0], "cpu", "cuda")
    assert same["divergence"] is None and same["values"]["compared"] > 40
    found = diff(computed[0], "cpu", "another rate")["divergence"]
    assert found["cause"] == "scalar"
    assert found["location"]["line"] == real_gpu.line(PROGRAM, "# update")


@pytest.mark.cuda
def test_a_graphs_result_gets_its_fingerprint_after_the_replay(computed):
    folder, facts = computed
    assert facts["replayed"] == 600
    assert figures(folder / "graph", "mean")[-1] == (6,)
