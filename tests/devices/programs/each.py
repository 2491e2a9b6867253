"""Runs several programs, each in a fork of this process, so that torch is imported once."""

import json
import os
import runpy
import sys
import tempfile

import torch._dynamo  # noqa: F401


def fork_each(commands):
    """Gives a child its command. It runs after the loop, which must not look like its own."""
    endings = []
    for command in commands:
        with tempfile.TemporaryFile("w+") as output:
            if not os.fork():
                os.dup2(output.fileno(), 1)
                return command
            status = os.waitstatus_to_exitcode(os.wait()[1])
            output.seek(0)
            endings.append([status, output.read()])
    print(json.dumps({"endings": endings}))
    sys.exit()


sys.argv = fork_each(json.loads(sys.argv[1]))
runpy.run_path(sys.argv[0], run_name="__main__")
