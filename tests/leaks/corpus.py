"""The programs of leaky.txt and healthy.txt. As a script, it records some in one process."""

import contextlib
import gc
import json
import sys
import types
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent


class Program(NamedTuple):
    source: str
    kind: str | None = None
    holder: str = ""
    bytes_per_step: int | None = None

    @property
    def line(self):
        (number,) = [n for n, text in enumerate(self.source.splitlines(), 1) if "# edit" in text]
        return number


def _read(name):
    prelude, programs = (HERE / "prelude.txt").read_text(), {}
    for part in (HERE / name).read_text().split("\n=== ")[1:]:
        heading, _, source = part.partition("\n")
        name, _, expected = heading.partition(": ")
        programs[name] = Program(prelude + source)
        if expected:
            kind, holder, size = expected.split(", ")
            programs[name] = Program(
                prelude + source, kind, holder, json.loads(size.replace("None", "null"))
            )
    return programs


LEAKY = _read("leaky.txt")
HEALTHY = {f"healthy_{name}": program for name, program in _read("healthy.txt").items()}
LIBRARIES = {f"with_{name}": program for name, program in _read("libraries.txt").items()}
PROGRAMS = LEAKY | HEALTHY | LIBRARIES


def record(folder, name, options):
    import opscope

    script = Path(folder, f"{name}.py")
    script.write_text(PROGRAMS[name].source)
    module, runner = types.ModuleType("__main__"), sys.modules["__main__"]
    module.__file__ = str(script)
    sys.modules["__main__"] = module
    try:
        with opscope.record(Path(folder, name), **options), contextlib.redirect_stdout(None):
            exec(compile(PROGRAMS[name].source, script, "exec"), vars(module))
    finally:
        sys.modules["__main__"] = runner
        vars(module).clear()


if __name__ == "__main__":
    import torch._dynamo  # noqa: F401  (the first optimizer imports it)

    gc.disable()  # so that a cycle's fate does not depend on the programs before it
    gc.freeze()  # each recording would search all that has been imported for modules
    for name in sys.argv[3:]:
        record(sys.argv[1], name, json.loads(sys.argv[2]))
        gc.collect(0)
