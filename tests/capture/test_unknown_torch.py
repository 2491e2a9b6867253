"""A torch that opscope has never met may lose detail, and never stops the program."""

import json
import os

import pytest
from support import python, write_program

# Private names that opscope uses and this program does not, as a later release might rename them.
GONE = [
    "torch._C._autograd._get_sequence_nr",
    "torch._C._autograd.SavedTensor",
    "torch._C._current_autograd_node",
    "torch._C._current_graph_task_id",
    "torch._C._DisableTorchDispatch",
    "torch._C._dynamo.eval_frame.set_eval_frame",
    "torch._library.custom_ops.OPDEFS",
    "torch.distributed.distributed_c10d._update_default_pg",
    "torch.utils._python_dispatch._push_mode",
]
# Each case has a process of its own, forked so that torch is imported once.
PROGRAM = """
    import gc, json, os, pkgutil, sys, traceback
    import torch, torch._dynamo
    import opscope

    def train():
        torch.manual_seed(0)
        model, kept = torch.nn.Linear(8, 8), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            kept.append(model(torch.ones(8)).exp().sum())
            kept[-1].backward()
            optimizer.step()
        return kept[-1].item()

    expected, statuses = train(), {}
    gc.freeze()
    for case in sys.argv[2:]:
        if child := os.fork():
            statuses[case] = os.waitpid(child, 0)[1]
            continue
        try:
            engine, name = case.split()
            owner, _, attribute = name.rpartition(".")
            delattr(pkgutil.resolve_name(owner), attribute)
            with opscope.record(f"{sys.argv[1]}/{case}", engine=engine, check=True):
                result = train()
            os._exit(result != expected)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    print(json.dumps(statuses))
"""


@pytest.fixture
def as_a_user():
    return {name: value for name, value in os.environ.items() if name != "OPSCOPE_DEBUG"}


def test_a_missing_private_name_never_stops_the_program(tmp_path, as_a_user):
    cases = [f"{engine} {name}" for engine in ("auto", "python") for name in GONE]
    done = python(write_program(tmp_path, PROGRAM), tmp_path, *cases, env=as_a_user)
    assert json.loads(done.stdout) == dict.fromkeys(cases, 0), done.stderr
