import json
import os
from pathlib import Path

import pytest
import support

HERE = Path(__file__).parent


class Machine:
    """Runs the programs of this folder. Each prints its facts as JSON, on its last line."""

    def __init__(self, **environment):
        self.environment = os.environ | environment

    def run(self, program, *args, opscope=None, status=0, **environment):
        command = ["-m", "opscope", "run", *opscope] if opscope else []
        done = support.python(
            *command,
            self.path(program),
            *args,
            status=status,
            env=self.environment | environment,
            timeout=600,
        )
        return json.loads(done.stdout.splitlines()[-1]) | {"stderr": done.stderr}

    def run_each(self, *jobs):
        """A job is the exit status to expect, a program and its arguments."""
        commands = [[str(self.path(program)), *map(str, args)] for _, program, *args in jobs]
        done = self.run("each.py", json.dumps(commands))
        assert [status for status, _ in done["endings"]] == [job[0] for job in jobs], done["stderr"]
        return [json.loads(output.splitlines()[-1]) for _, output in done["endings"]]

    def path(self, program):
        return HERE / "programs" / program

    def line(self, program, text):
        return support.line_of(self.path(program).read_text(), text)


@pytest.fixture(scope="session")
def test_device():
    import torch

    if torch.backends.cuda.is_built() and torch.cuda.is_available():
        pytest.skip("torch takes one kind of accelerator at a time")
    paths = [str(HERE / "stand_in"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return Machine(PYTHONPATH=os.pathsep.join(paths))


@pytest.fixture(scope="session")
def pretend_gpu(tmp_path_factory):
    import torch
    from devices.pretend_gpu import build

    if not torch.version.cuda:
        pytest.skip("this torch was built without CUDA")
    return Machine(**build(tmp_path_factory.mktemp("pretend_gpu")))


@pytest.fixture(scope="session")
def real_gpu():
    import torch

    if not (torch.version.cuda and torch.cuda.is_available()):
        pytest.skip("there is no NVIDIA GPU")
    return Machine()


@pytest.fixture(scope="session", params=[pytest.param("real", marks=pytest.mark.cuda), "pretend"])
def gpu(request):
    return request.getfixturevalue(f"{request.param}_gpu")
