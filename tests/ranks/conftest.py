import pytest
from ranks.jobs import TRAINING, environment, torchrun
from support import python, write_program

# One launch records several jobs, since starting three interpreters costs more than they do.
SCENARIOS = """
    import sys
    import torch.distributed as dist
    import opscope

    sys.path.insert(0, sys.argv[1])
    import training

    dist.init_process_group("gloo")
    for strategy in ("ddp", "fsdp"):
        for case in ("healthy", "check", "leak"):
            with opscope.record(f"{strategy}-{case}", check=case == "check", job="test"):
                training.train(strategy, case)
            training.history.clear()
    dist.destroy_process_group()
"""


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """A folder of recordings of two real ranks: `ddp-leak`, `fsdp-check` and so on."""
    folder = tmp_path_factory.mktemp("ranks")
    program = write_program(folder, SCENARIOS)
    python(*torchrun(program, TRAINING.parent), cwd=folder, env=environment())
    return folder
