"""Run many programs for the price of one import of torch: each in a fork of one interpreter."""

import json
from subprocess import CompletedProcess

from support import python, write_program

RUNNER = """
    import json, os, runpy, sys, traceback
    import opscope, torch
    import torch._dynamo  # optimizers and the Python engine import it, which takes seconds

    statuses = {}
    for name, arguments in json.loads(sys.argv[1]).items():
        if not (pid := os.fork()):
            os.chdir(name)
            for number, file in ((1, "stdout"), (2, "stderr")):
                os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT), number)
            sys.argv, status = [os.path.abspath("program.py"), *arguments], 0
            try:
                runpy.run_path(sys.argv[0], run_name="__main__")
            except BaseException:
                traceback.print_exc()
                status = 1
            sys.stdout.flush()
            os._exit(status)
        statuses[name] = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    print(json.dumps(statuses))
"""


def run_all(folder, programs):
    """`programs` has the source and the arguments of each, by name.

    Gives a function from a name to that program's folder and its finished process.
    """
    for name, (source, *_) in programs.items():
        (folder / name).mkdir()
        write_program(folder / name, source)
    arguments = {name: list(map(str, rest)) for name, (_, *rest) in programs.items()}
    runner = write_program(folder, RUNNER, "runner.py")
    statuses = json.loads(python(runner, json.dumps(arguments), cwd=folder, timeout=600).stdout)

    def outcome(name, status=0):
        stdout, stderr = ((folder / name / file).read_text() for file in ("stdout", "stderr"))
        assert statuses[name] == status, stderr
        return folder / name, CompletedProcess(name, status, stdout, stderr)

    return outcome
