"""What is recorded of escaping pointers and of the source, and that the program cannot tell."""

import ast
import json
import random
import sysconfig
import tokenize
from pathlib import Path

import pytest
from support import line_of, python, write_program

from opscope.analysis.unobserved import escaped_blocks, escapes
from opscope.api.loading import load_trace
from opscope.capture.outline import outline
from opscope.log.notes.uses import SourceFile
from opscope.trace.notes import notes_of

PROGRAM = """
    import copy, gc, io, json, pickle, numpy, torch, opscope
    from torch.utils.dlpack import to_dlpack

    PASSWORD = "hunter2"  # and so is swordfish

    class Logged(torch.Tensor):
        calls = []
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            cls.calls.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    def observe():
        Logged.calls.clear()
        logged = torch.arange(4.0).as_subclass(Logged)
        same = logged.data_ptr() == logged.untyped_storage().data_ptr()
        errors = []
        for call in (lambda: to_dlpack(3), torch.ones(1, requires_grad=True).numpy):
            try:
                call()
            except (TypeError, RuntimeError) as error:
                errors.append(str(error))
        method = pickle.loads(pickle.dumps(torch.Tensor.data_ptr))
        compiled = torch.compile(lambda x: x.numpy() + 1, backend="eager", fullgraph=True)
        return [same, Logged.calls[:], errors, id(method), compiled(torch.ones(2)).tolist()]

    before, callbacks = observe(), gc.callbacks[:]
    with opscope.record("run"):
        torch._dynamo.reset()
        during = observe()
        torch.ones(500).data_ptr()  # escapes 1
        numpy.asarray(torch.ones(500))  # escapes 2
        numpy.from_dlpack(torch.ones(500))  # escapes 3
        to_dlpack(torch.ones(500))  # escapes 4
        torch.ones(500)[2:].untyped_storage()  # escapes 5
        kept = torch.ones(500)
        copy.deepcopy(kept), pickle.dumps(kept), torch.save(kept, io.BytesIO()), kept.is_shared()
        for _ in range(5000):
            torch.ones(500).numpy()  # escapes 6
    ours = [each for each in gc.callbacks if "on_collection" in repr(each)]
    print(json.dumps([before, during, observe(), len(ours)]))
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("escapes")
    done = python(write_program(folder, PROGRAM), cwd=folder)
    return folder / "run", load_trace(folder / "run"), json.loads(done.stdout)


def test_only_pointers_that_the_program_gets_have_escaped(recorded):
    trace = recorded[1]
    sites = trace.blocks.site[escaped_blocks(trace) & (trace.blocks.size == 2000)]
    lines = {trace.sites[site].location.line for site in set(sites.tolist())}
    assert lines == {line_of(PROGRAM, f"# escapes {n}") for n in range(1, 7)}


def test_the_notes_grow_with_the_logarithm_of_the_escapes(recorded):
    trace, line = recorded[1], line_of(PROGRAM, "# escapes 6")
    numbers = [e.number for e in escapes(trace) if trace.sites[e.site].location.line == line]
    assert numbers == [*range(1, 17), *(2**n for n in range(5, 13))]


def test_subclasses_pickle_and_dynamo_see_no_difference(recorded):
    before, during, after, callbacks_left = recorded[2]
    assert before == during == after
    assert (before[0], len(before[2]), callbacks_left) == (True, 2, 0)


def test_the_source_is_recorded_without_its_secrets(recorded):
    folder, trace, _ = recorded
    (source,) = notes_of(trace, SourceFile)
    assert source.data.text.splitlines()[line_of(PROGRAM, "hunter2") - 1] == "PASSWORD = ''"
    everything = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    assert b"hunter2" not in everything
    assert b"swordfish" not in everything


def statements(text):
    nodes = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.stmt))
    return [(type(node), node.lineno, node.end_lineno) for node in nodes]


def names(text):
    return {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}


def test_an_outline_has_the_same_statements_and_names_on_the_same_lines():
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = ['é = f"{a!r:{b}} #" "x"; c = 1 if d else-2.5j\nreturn_ = ("""\n""" f\'{e["key"]}\')']
    for file in random.Random(0).sample([f for f in library if f.stat().st_size < 30_000], 12):
        with tokenize.open(file) as source:
            texts.append(source.read())
    for text in texts:
        result = outline(text)
        assert statements(result) == statements(text)
        assert names(result) | {"str"} == names(text) | {"str"}
    assert "key" not in outline(texts[0])
