import pytest
from ranks.jobs import TRAINING, environment
from support import python, write_program

# Two forked ranks record several jobs, since importing torch costs more than the jobs do.
SCENARIOS = """
    import os, sys
    import torch._dynamo, torch.distributed as dist, torch.multiprocessing as mp
    import opscope

    sys.path.insert(0, sys.argv[1])
    import training

    def work(rank):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        for strategy in ("ddp", "fsdp"):
            for case in ("healthy", "check", "leak"):
                with opscope.record(f"{strategy}-{case}", check=case == "check", job="test"):
                    training.train(strategy, case)
                training.history.clear()
        dist.destroy_process_group()

    mp.start_processes(work, nprocs=2, start_method="fork")
"""


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """A folder of recordings of two real ranks: `ddp-leak`, `fsdp-check` and so on."""
    folder = tmp_path_factory.mktemp("ranks")
    program = write_program(folder, SCENARIOS)
    python(program, TRAINING.parent, cwd=folder, env=environment())
    return folder
