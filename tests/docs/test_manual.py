"""Every command and script in the manual runs, and every link leads somewhere."""

import gzip
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from distributed import LocalCluster
from msprof.conftest import Collection
from support import cli, python, write_program

PROJECT = Path(__file__).parents[2]
PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]

# These set up or test the project itself, so running them here would never end.
PROJECT_COMMANDS = re.compile(
    r"make |pip install|cd web|npm |pytest -m cuda|python (benchmarks|tests)/"
)

TRAIN = """
    import opscope, torch

    model, kept = torch.nn.Linear(64, 64), []
    for step in range(6):
        opscope.mark("step")
        kept.append(model(torch.ones(64, 64)).relu())
        opscope.step()
"""

PROFILE = """
    import torch

    with torch.profiler.profile(profile_memory=True) as profiler:
        torch.ones(64).neg()
    profiler.export_chrome_trace("traces/trace.json")
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    in_tables = re.findall(r"\| `(opscope \w+ [^`]*)` \|", page.read_text())
    return [line for line in dict.fromkeys(lines + in_tables) if not PROJECT_COMMANDS.match(line)]


def scripts(page):
    return [block for block in blocks(page, "python") if block.startswith(("import ", "from "))]


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """A folder with the files that the manual's commands name."""
    folder = tmp_path_factory.mktemp("examples")
    write_program(folder, TRAIN, "train.py")
    write_program(folder, f"{sys.executable} train.py", "launch.sh")
    write_program(folder, "def test_nothing(): assert True", "test_model.py")
    for name in ("run", "node1"):
        cli("run", "-q", "-o", f"{name}.opscope", "train.py", cwd=folder)
    for name in ("before", "after", "node0"):
        shutil.copytree(folder / "run.opscope", folder / f"{name}.opscope")
    cli("export", "run.opscope", "--to", "snapshot", "-o", "snapshot.pickle", cwd=folder)
    (folder / "traces").mkdir()
    python(write_program(folder, PROFILE, "make_trace.py"), cwd=folder)
    (folder / "trace.json.gz").write_bytes(
        gzip.compress((folder / "traces/trace.json").read_bytes())
    )
    collection = Collection(folder / "PROF_000001_20250615150640000_EXAMPLE")
    collection.kernel(100, "Add", stream=1, task_id=1)
    collection.write()
    return folder


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page) or scripts(page)], ids=lambda page: page.stem
)
def test_commands_and_scripts_run(page, examples, tmp_path, request):
    folder = shutil.copytree(examples, tmp_path / "project")
    shell = "\n".join(commands(page))
    for output in re.findall(r"-o (\S+\.pickle)", shell):
        (folder / output).unlink(missing_ok=True)
    if "--scheduler" in shell:
        cluster = LocalCluster(
            1, 1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None
        )
        request.addfinalizer(cluster.close)
        shell = re.sub(r"tcp://\S+", cluster.scheduler_address, shell)
    shell = re.sub(r"--fail-on \S*(leak|warning)\S*.*", r"\g<0> || [ $? = 1 ]", shell)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-exc", f"{shell}\nwait"],
        cwd=folder,
        env={**os.environ, "PATH": path},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert "Traceback" not in done.stderr
    for script in scripts(page):
        python(write_program(folder, script, "example.py"), cwd=folder)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_targets_and_files_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    for target in re.findall(r"(?:^|`)make ([\w-]+)", text, re.MULTILINE):
        assert f"\n{target}:" in (PROJECT / "Makefile").read_text()
    for script in re.findall(r"benchmarks/\w+\.py", text):
        assert (PROJECT / script).exists()
