"""One notebook, run once in a real kernel."""

import html
import re
import shutil
import sys

import pytest
from support import python

nbformat = pytest.importorskip("nbformat")
nbclient = pytest.importorskip("nbclient")

CELLS = {
    "setup": "import os, signal, time, torch, opscope\n"
    "def helper():\n    return torch.ones(2**19)  # </iframe><b>",
    "plain": "%%opscope\n\nbig = torch.ones(2**20)\nsmall = helper()\n%pwd\nlen(big)",
    "lines": "[tuple(line.values())[:3] for line in opscope_trace.report().devices.cpu.by_line]",
    "pandas": "int(opscope_trace.blocks.to_pandas()['size'].max())",
    "load": "%load_ext opscope",
    "options": "%%opscope -q --level memory --var mine -o 'my run'\ndel big; torch.ones(8);",
    "kept": "len(mine.ops), opscope.load('my run').report().counts.allocations",
    "taken": "%%opscope -o 'my run'\nprint('ran')",
    "unknown": "%%opscope --nonsense\nprint('ran')",
    "syntax": "%%opscope\nx = 1\ny = = 2",
    "raises": "%%opscope --var failed\nx = torch.ones(4)\nraise ValueError('mine')",
    "interrupt": "%%opscope --var stopped\nx = torch.ones(16)\n"
    "os.kill(os.getpid(), signal.SIGINT); time.sleep(60)",
    "after": "[[op for (op,) in t.sql('SELECT name FROM ops')] for t in (failed, stopped)]",
    "submitter": "from concurrent.futures import ThreadPoolExecutor\n"
    "def pooled():\n    return ThreadPoolExecutor(1).submit(torch.ones, 2**22).result()",
    "pooled": "%%opscope\nmade = pooled()",
    "itself": "mine",
    "large": "import opscope.report.html as d\nd.NOTEBOOK_BYTES = 1000\nmine.report()",
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS.values())))
    client = nbclient.NotebookClient(
        notebook, timeout=240, allow_errors=True, coalesce_streams=True
    )
    client.km = client.create_kernel_manager()
    client.km.kernel_spec.argv[0] = sys.executable
    client.km.transport, client.km.ip = "ipc", str(folder / "kernel")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder))
        client.execute(cwd=folder, cleanup_kc=True)
    return {name: cell.outputs for name, cell in zip(CELLS, notebook.cells, strict=True)}


def plain(output):
    return output.data["text/plain"]


def test_a_cell_shows_its_report_and_then_its_value(outputs):
    shown, value = outputs["plain"]
    assert re.search(r"4\.0 MiB +67% +In\[2\]:3 +big = torch.ones\(2\*\*20\)", plain(shown))
    assert re.search(r"2\.0 MiB +33% +In\[1\]:3 +return torch.ones\(2\*\*19\)", plain(shown))
    assert plain(value) == str(2**20)
    assert plain(*outputs["lines"]) == str([("In[2]", 3, 2**22), ("In[1]", 3, 2**21)])
    assert plain(*outputs["pandas"]) == str(2**22)


def test_work_on_a_pool_is_named_after_the_cell_that_submitted_it(outputs):
    number = list(CELLS).index("submitter") + 1
    assert re.search(rf"16\.0 MiB +\d+% +In\[{number}\]:3", plain(*outputs["pooled"]))


def test_options_are_those_of_run(outputs):
    assert outputs["load"] == outputs["options"] == []
    assert plain(*outputs["kept"]) == "(0, 1)"
    for name, cause in (("taken", "is not empty"), ("unknown", "--nonsense")):
        (output,) = outputs[name]
        assert "UsageError" in str(output) and cause in str(output)


def test_what_ends_a_cell_surfaces_after_its_report(outputs):
    for name, kind in (("raises", "ValueError"), ("interrupt", "KeyboardInterrupt")):
        shown, error = outputs[name]
        assert "Peak on cpu" in plain(shown) and error.ename == kind
    traceback = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(outputs["raises"][1].traceback))
    assert "-> 3 raise ValueError('mine')" in traceback and "cells.py" not in traceback
    assert plain(*outputs["after"]) == str([["aten::ones"]] * 2)
    (error,) = outputs["syntax"]
    assert (error.ename, error.evalue) == ("SyntaxError", "invalid syntax (In[10], line 3)")


def test_a_page_that_is_too_large_gives_way_to_text(outputs):
    assert "<iframe" in outputs["itself"][0].data["text/html"]
    page = outputs["large"][0].data["text/html"]
    assert "<iframe" not in page and "Peak on cpu" in page and "too large" in page


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_page_draws_itself_inside_its_sandbox(outputs):
    playwright = pytest.importorskip("playwright.sync_api")
    output, problems = outputs["plain"][0].data["text/html"], []
    assert html.escape("</iframe><b>") in output and "<b>" not in output
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda message: message.type == "error" and problems.append(message))
        page.set_content(output)
        frame = page.frames[1]
        frame.get_by_text("In[2]:3").first.wait_for()
        assert frame.locator("canvas").count() and frame.evaluate("origin") == "null"
    assert not problems


def test_importing_opscope_elsewhere_loads_nothing_for_notebooks():
    loaded = python("-c", "import sys, opscope; print(*sys.modules)").stdout.split()
    assert not {"IPython", "opscope.integrations.notebook", "numpy", "torch"} & set(loaded)
