"""The programs of the text files here. As a script, it records some in one process."""

import contextlib
import gc
import json
import os
import re
import sys
import types
from pathlib import Path
from typing import NamedTuple

from renaming import renamed

HERE = Path(__file__).parent


class Program(NamedTuple):
    source: str
    kind: str | None = None
    holder: str = ""
    bytes_per_step: int | None = None
    remedy: str = ""

    def line(self, mark):
        (number,) = [n for n, text in enumerate(self.source.splitlines(), 1) if mark in text]
        return number


def _read(name):
    prelude, programs = (HERE / "prelude.txt").read_text(), {}
    for part in (HERE / name).read_text().split("\n=== ")[1:]:
        heading, _, source = part.partition("\n")
        name, _, expected = heading.partition(": ")
        programs[name] = Program(prelude + source)
        if expected:
            kind, holder, size, *remedy = expected.split(", ")
            size = None if size == "None" else int(size)
            programs[name] = Program(prelude + source, kind, holder, size, *remedy)
    return programs


def _fixed(source):
    return re.sub(r"(?m)^.*\n( *)# fixed: ", r"\1", source).replace("# added: ", "")


LEAKY, GROWING = _read("leaky.txt"), _read("growing.txt")
HEALTHY = {f"healthy_{name}": program for name, program in _read("healthy.txt").items()}
ORIGINALS = LEAKY | GROWING | HEALTHY
FIXED = {
    f"fixed_{name}": Program(_fixed(program.source))
    for name, program in ORIGINALS.items()
    if program.remedy
}
RENAMED = {f"renamed_{name}": Program(renamed(p.source)) for name, p in ORIGINALS.items()}
PROGRAMS = ORIGINALS | FIXED | RENAMED


def record(folder, name, options):
    import opscope

    script = Path(folder, f"{name}.py")
    script.write_text(PROGRAMS[name].source)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = str(script)
    with opscope.record(Path(folder, name), **options), contextlib.redirect_stdout(None):
        exec(compile(PROGRAMS[name].source, script, "exec"), vars(module))


def main(folder, options, *names):
    """Each program runs in a fork, so that what one leaks is no part of the next one's peak."""
    import torch

    import opscope

    torch.set_num_threads(1)
    with opscope.record(Path(folder, "imports"), **json.loads(options)):
        weight = torch.ones(1, requires_grad=True)
        torch.optim.SGD([weight]).step()
    gc.disable()  # so that a cycle's fate does not depend on what was imported
    gc.freeze()  # each recording would search all that has been imported for modules
    for name in names:
        if not (child := os.fork()):
            record(folder, name, json.loads(options))
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0, name


if __name__ == "__main__":
    main(*sys.argv[1:])
