"""The checker on whole programs: each fault is named at its line, and healthy code is quiet."""

import ast
import os
import re
import subprocess
from functools import cache
from pathlib import Path

import pytest
from support import line_of, python, report, run_program

import opscope
from opscope.capture.native.build import torch_flags

HERE = Path(__file__).parent
MODULES = ("faulty.py", "healthy.py", "nans.py", "loaders.py", "graphs.py")
PORTABLE = MODULES[:4]  # for the Python engine too
# These need red zones, the following of lines, or operators that a dispatch mode does not see.
NATIVE_ONLY = {
    *("a_fresh_output_is_overrun", "a_copy_overruns_both_blocks", "a_negative_bin_is_counted"),
    *("a_workspace_is_overrun_and_freed", "plain_code_overruns_a_tensor"),
    "a_kernel_leaves_its_tail",
    *("unwritten_results_become_a_list", "jit_tracing"),
    "a_custom_operator_marks_missing_values",
    "a_spoiled_checkpoint_is_assigned",
    *("numpy_adds_noise_in_the_first_epoch", "a_lazy_cache_is_augmented"),
    *("a_patch_is_erased_with_noise", "an_augmented_sample_is_stored_back"),
    "a_stream_scales_what_it_keeps",
}


@cache
def programs(module):
    """Each program's name, with the findings that it must get as (kind, line)."""
    source = (HERE / module).read_text()
    lines = source.splitlines()
    return {
        function.name: {
            (kind, number)
            for number in range(function.lineno, function.end_lineno + 1)
            if (marked := re.search(r"# fault: (.*)", lines[number - 1]))
            for kind in marked[1].split()
        }
        for function in ast.parse(source).body
        if isinstance(function, ast.FunctionDef) and not function.name.startswith("_")
    }


def build_planted(folder):
    library = folder / "planted.so"
    command = ["c++", HERE / "planted.cpp", *torch_flags(), "-O0", "-o", library]
    subprocess.run(command, check=True)
    return str(library)


def record(folder, engine, modules, **environment):
    """One process for all, as importing torch takes longer than most programs."""
    chosen = [
        f"{module}:{name}"
        for module in modules
        for name in programs(module)
        if engine == "native" or name not in NATIVE_ONLY  # an overrun would corrupt the heap
    ]
    env = os.environ | environment
    done = python(HERE / "programs.py", folder, engine, *chosen, env=env, timeout=1800)
    assert "Traceback" not in done.stderr, done.stderr
    return folder


def alarms_in(recording):
    result = opscope.load(recording).report()
    assert result.counts.ops and "nonfinite" not in result.not_analysed
    return [finding for finding in result.findings if finding.severity != "advice"]


def assert_exact(findings, module, name):
    found = sorted((f.kind, f.location.line) for f in findings)
    assert found == sorted(programs(module)[name]), name
    assert all(f.location.file == str(HERE / module) and f.remedy and f.evidence for f in findings)


@pytest.fixture(scope="module")
def alarms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    record(folder, "native", MODULES)
    return lambda module, name: alarms_in(folder / module / name)


@pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module in MODULES for name in programs(module)]
)
def test_exactly_the_planted_faults_are_found(alarms, module, name):
    assert_exact(alarms(module, name), module, name)


def test_the_python_engine_finds_the_same_kinds_with_torch_operators(tmp_path):
    """Its hashes and scans are those that accelerators use."""
    record(tmp_path, "python", PORTABLE)
    wanted = {
        (module, name): {kind for kind, _ in faults}
        for module in PORTABLE
        for name, faults in programs(module).items()
        if name not in NATIVE_ONLY
    }
    assert {key: {f.kind for f in alarms_in(tmp_path.joinpath(*key))} for key in wanted} == wanted


@pytest.mark.libraries
@pytest.mark.parametrize("module", ["models.py", "graphs.py", "compiled.py"])
def test_large_libraries_inductor_and_cpp_operators(tmp_path, module):
    library = build_planted(tmp_path) if module == "compiled.py" else ""
    record(tmp_path, "native", [module], COMPILE_BACKEND="inductor", PLANTED_LIBRARY=library)
    for name in programs(module):
        assert_exact(alarms_in(tmp_path / module / name), module, name)


@pytest.mark.parametrize(
    ("name", "evidence"),
    [
        ("a_feature_is_missing", {"index": [13, 2], "sample": 13, "step": 3}),
        ("a_worker_loads_a_nan", {"index": [2], "sample": 13, "step": 3}),
        ("a_worker_inherits_a_nan", {"index": [13, 2], "sample": 13, "step": 3}),
        ("a_checkpoint_is_spoiled", {"index": [0, 1], "tensor": "float32[1, 3]"}),
    ],
)
def test_a_nan_that_entered_has_its_index_and_step(alarms, name, evidence):
    (finding,) = alarms("nans.py", name)
    assert evidence.items() <= dict(finding.evidence).items()
    assert ("checkpoint" in finding.remedy) == ("checkpoint" in name)


def test_findings_show_their_evidence(alarms):
    (overrun,) = alarms("faulty.py", "a_copy_overruns_both_blocks")
    assert overrun.evidence.argument == "out"
    assert overrun.evidence.changed_bytes == "36 to 40"
    assert [place.role for place in overrun.related] == ["called", "allocated"]

    assert len(overrun.blocks) == 1

    (shift,) = alarms("faulty.py", "columns_shift_in_place")
    assert (shift.op, shift.evidence.distance) == ("aten::copy_", "-4 bytes")
    assert shift.evidence.written == {
        "name": "self",
        "shape": [6, 8],
        "strides": [9, 1],
        "offset": 1,
        "dtype": "float32",
    }

    (skipped,) = alarms("faulty.py", "a_loop_skips_the_first_column")
    assert skipped.evidence.unwritten_elements == 5
    assert [place.role for place in skipped.related] == ["allocated", "read", "last written"]

    (update,) = alarms("faulty.py", "an_update_divides_by_zero")
    assert update.evidence.inputs[:2] == [
        "self float32[3] from 1 to 1",
        "tensor1 float32[3] from 0 to 2",
    ]

    assert "learning rate" not in update.remedy
    assert "learning rate" in alarms("faulty.py", "training_diverges")[0].remedy

    (pointer,) = alarms("faulty.py", "a_raw_pointer_clears_an_input")
    assert (pointer.evidence.saved_as, pointer.evidence.times) == ("mat1", 3)


@pytest.mark.libraries
def test_a_slice_of_the_opinfo_database_is_clean():
    done = python(HERE / "opinfo_sweep.py", 40)
    assert int(re.search(r'"samples": (\d+)', done.stdout)[1]) > 100


DISTRIBUTED = """
    import torch
    import torch.distributed as dist
    import torch.distributed._functional_collectives as funcol
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def train(model):
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            loss = model(torch.randn(4, 7)).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            gathered = torch.empty(2)
            dist.all_gather(list(gathered.unbind()), loss.detach(), async_op=True).wait()
            gathered.mean().item()

    def model():
        return nn.Sequential(nn.Linear(7, 9), nn.BatchNorm1d(9), nn.ReLU(), nn.Linear(9, 3))

    def spoil(rank):
        replica = nn.parallel.DistributedDataParallel(nn.Linear(2, 1, bias=False))
        optimizer = torch.optim.Adam(replica.parameters())
        for step in range(3):
            loss = replica(torch.ones(2)).sum() / (rank + step)  # an infinity on rank 0
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(replica(torch.ones(2)).item())
        score = torch.tensor([1.0 - 2 * rank]).sqrt()  # a NaN on rank 1
        total = funcol.all_reduce(score, "sum", dist.group.WORLD).wait()
        if rank == 0:
            print((total * 2).item())

    def work(rank):
        store = dist.FileStore(__file__ + ".store", 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        train(nn.parallel.DistributedDataParallel(model(), gradient_as_bucket_view=True))
        sharded, mesh = model(), init_device_mesh("cpu", (2,))
        fully_shard(sharded[3], mesh=mesh)
        train(fully_shard(sharded, mesh=mesh))
        dist.barrier()
        if rank == 1:
            torch.empty(3).sum()
        spoil(rank)
        dist.destroy_process_group()

    torch.optim.SGD([torch.zeros(1)])  # its imports are slow, so they are done once
    torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


def test_ddp_and_fsdp_are_quiet_and_a_fault_names_the_rank_that_made_it(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    recording, _ = run_program(tmp_path, DISTRIBUTED, "--check", env=environment)
    findings = [f for f in report(recording)["findings"] if f["severity"] != "advice"]
    assert sorted((f["kind"], f["location"]["line"], f["ranks"]) for f in findings) == [
        ("nonfinite", line_of(DISTRIBUTED, "an infinity on rank 0"), [0]),
        ("nonfinite", line_of(DISTRIBUTED, "a NaN on rank 1"), [1]),
        ("uninitialized_read", line_of(DISTRIBUTED, "torch.empty(3)"), [1]),
    ]
