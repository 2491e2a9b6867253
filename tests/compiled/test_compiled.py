"""Memory in compiled code has the user's statement and module, and needless compiling is named."""

import json
import os
from pathlib import Path

import pytest
import support
import torch

from opscope.analysis.options import Options
from opscope.analysis.summary import summarise
from opscope.api.loading import load_trace
from opscope.capture.compiling.statements import Statement, of_inductor_code

PROGRAM = Path(__file__).with_name("program.py")
IS_2_8 = torch.__version__ < "2.9"


def line(text, file=PROGRAM):
    return str(file), support.line_of(file.read_text(), text)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    variables = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "cache"), "ATEN_CPU_CAPABILITY": "default"}
    facts = json.loads(support.python(PROGRAM, folder, env=os.environ | variables).stdout)
    assert facts["cache_hits"] and not facts["imported"]
    return folder


def made(trace, size, in_backward):
    sites = (trace.sites[site] for site in trace.blocks.site[trace.blocks.size == size])
    own = [site for site in sites if site.compiled and bool(site.node) == in_backward]
    return {(site.location[:2], site.module.partition(".")[2]) for site in own}


@pytest.mark.parametrize("scene", ["aot_eager", "inductor", "cache_hit"])
def test_a_buffer_has_its_statement_and_module(folder, scene):
    if scene == "aot_eager" and IS_2_8:
        pytest.skip("this torch's aot_eager interprets the graph, and runs no generated lines")
    trace = load_trace(folder / scene)
    file = folder / "moved.py" if scene == "cache_hit" else PROGRAM
    for layer, width in enumerate((101, 103)):
        assert made(trace, 4 * 7 * width, False) == {(line("wide = ", file), f"{layer}.up")}
        (gradient,) = made(trace, 4 * 7 * width, True)
        assert gradient[0] == line("return self.down", file)
        # torch 2.8 names no node in backward, so it goes to the model, which holds both layers.
        assert gradient[1] == ("" if IS_2_8 else f"{layer}.down")
    files = {site.location.file for site in trace.sites if site.location}
    assert files <= {str(file), str(PROGRAM)}


def recompiles(folder, scene):
    findings = summarise(load_trace(folder / scene), Options()).findings
    return [finding for finding in findings if finding.kind == "recompile"]


@pytest.mark.skipif(IS_2_8, reason="this torch keeps no line for a guard")
def test_a_changing_attribute_is_named_at_the_line_that_reads_it(folder):
    (finding,) = recompiles(folder, "first")
    assert (finding.location.file, finding.location.line) == line("1 + self.level")
    assert [(each.file, each.line) for each in finding.related] == [line("(torch.ones(3))")]


def test_a_changing_attribute_is_named_with_the_call(folder):
    (finding,) = recompiles(folder, "first")
    assert line("(torch.ones(3))") in [
        (at.file, at.line) for at in (finding.location, *finding.related)
    ]
    assert finding.evidence["recompiles"] == 5 and "self.level == 4. That" in finding.message
    assert "tensor" in finding.remedy and "limit" not in finding.message


def test_reaching_torchs_limit_is_said(folder):
    (finding,) = recompiles(folder, "limit")
    assert finding.evidence["recompiles"] == 7 and "uncompiled" in finding.message


def test_changing_shapes_are_named_at_the_call(folder):
    (finding,) = recompiles(folder, "shapes")
    assert (finding.location.file, finding.location.line) == line("torch.ones(size)")
    assert "size mismatch" in finding.message and "dynamic=True" in finding.remedy


@pytest.mark.parametrize("scene", ["settled", "dynamic", "inductor"])
def test_compiling_that_comes_to_an_end_is_quiet(folder, scene):
    assert not recompiles(folder, scene)


def trace_at(file, number, text):
    return f'  File "{file}", line {number}, in forward\n    {text}\n'


def test_a_kernel_with_no_names_goes_to_the_layer_between_its_neighbours():
    texts = ["h = self.up(x)", "h = h.relu()"] * 3
    graph = [
        Statement(f"n{at}", trace_at("new.py", 5 + at % 2, text), f".layers.{at // 2}")
        for at, text in enumerate(texts)
    ]
    source = ["# Source Nodes: [n0]", "kernel()", "# Source Nodes: [n2]", "kernel()", "mm()", "k()"]
    cached = {at + 1: trace_at("old.py", 50 + at % 2, text) for at, text in enumerate(texts)}
    cached[7] = trace_at("old.py", 60, "since_renamed()")
    code = of_inductor_code("generated.py", "\n".join(source), cached, graph)
    assert [(start, code.stacks[stack], module) for start, stack, module in code.lines] == [
        (1, [("new.py", 5, "forward")], ".layers.0"),
        (2, [("new.py", 6, "forward")], ".layers.0"),
        (3, [("new.py", 5, "forward")], ".layers.1"),
        (4, [("new.py", 6, "forward")], ".layers"),  # either of the last two
        (5, [("new.py", 5, "forward")], ".layers"),
        (6, [("new.py", 6, "forward")], ".layers"),
        (7, [], ""),
    ]
