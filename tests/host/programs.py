"""Record many programs for the price of importing torch once: each runs in a fork."""

from pathlib import Path

from support import python, write_program

_DRIVER = """
import multiprocessing, os, runpy, sys, traceback
import torch, torch._dynamo, opscope
import opscope.capture.host.sampler
from opscope.capture import engine

engine.load("native")
multiprocessing.set_start_method("fork")  # no longer the default in Python 3.14
for script in sys.argv[2:]:
    if child := os.fork():
        assert os.waitpid(child, 0)[1] in (0, 9), script
        continue
    try:
        sys.stdout = open(script + ".out", "w", buffering=1)
        with opscope.record(script + ".opscope", level=sys.argv[1]):
            names = runpy.run_path(script, run_name="__main__")
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
"""


def record_all(folder, sources, level="ops", **kwargs):
    """Gives the path of each program's recording, by its name."""
    scripts = {name: write_program(folder, text, f"{name}.py") for name, text in sources.items()}
    python("-c", _DRIVER, level, *scripts.values(), timeout=900, **kwargs)
    return {name: Path(f"{script}.opscope") for name, script in scripts.items()}


def output_of(recording):
    return recording.with_suffix(".out").read_text()


def mock_cgroup(folder, version=2, limit=2**30, used=2**29, cache=0, oom_kills=0):
    folder.mkdir(parents=True, exist_ok=True)
    if version == 2:
        files = {
            "memory.max": limit or "max",
            "memory.current": used + cache,
            "memory.stat": f"anon {used}\ninactive_file {cache}\nactive_file 0",
            "memory.events": f"oom 0\noom_kill {oom_kills}\noom_group_kill 0",
        }
    else:
        files = {
            "memory.limit_in_bytes": limit or 9223372036854771712,
            "memory.usage_in_bytes": used + cache,
            "memory.stat": f"inactive_file 0\ntotal_inactive_file 0\ntotal_active_file {cache}",
            "memory.oom_control": f"oom_kill_disable 0\nunder_oom 0\noom_kill {oom_kills}",
        }
    for name, text in files.items():
        (folder / name).write_text(f"{text}\n")
    return folder
