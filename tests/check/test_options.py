"""Choosing what to check, strict mode, leaving the program alone, and reading the notes."""

import ctypes
import gc
import random
import sys
import weakref
from dataclasses import replace

import pytest
import torch
from support import cli, line_of, run_program
from torch import nn

import opscope
from opscope.analysis.options import Options
from opscope.analysis.summary import summarise
from opscope.api.loading import load_trace
from opscope.log.settings import CHECK_RULES


def two_faults():
    x = torch.ones(4, 4)
    x[:, 1:] += x[:, :-1]
    torch.empty(4).sum()


def kinds(path):
    return [f.kind for f in opscope.load(path).report().findings if f.severity != "advice"]


@pytest.mark.parametrize(
    ("options", "found"),
    [
        ({"check": True}, ["overlap", "uninitialized_read"]),
        ({"check": True, "level": "memory"}, ["overlap", "uninitialized_read"]),
        ({"check": ["overlap"]}, ["overlap"]),
        ({"check_ops": ["su?"]}, ["uninitialized_read"]),
        ({"check_ops": ["aten::add_.*"]}, ["overlap"]),
        ({"check_steps": "1"}, ["overlap", "uninitialized_read"]),
        ({"check_steps": "0,2-"}, []),
        ({}, []),
    ],
)
def test_rules_operators_and_steps_can_be_chosen(tmp_path, options, found):
    with opscope.record(tmp_path, **options):
        for step in range(3):
            two_faults() if step == 1 else torch.ones(1)
            opscope.step()
    assert kinds(tmp_path) == found


@pytest.mark.parametrize("check", [False, True, ["overlap"]])
def test_rules_that_did_not_run_are_not_called_clean(tmp_path, check):
    with opscope.record(tmp_path, check=check):
        torch.ones(1)
    unknown = opscope.load(tmp_path).report().not_analysed
    ran = CHECK_RULES if check is True else check or ()
    assert unknown.keys() & set(CHECK_RULES) == set(CHECK_RULES) - set(ran)
    assert len({unknown[rule] for rule in CHECK_RULES if rule not in ran}) <= 1


@pytest.mark.parametrize("engine", ["native", "python"])
def test_strict_mode_raises_at_the_faulty_operator(tmp_path, engine):
    x, root = torch.zeros(2), torch.zeros(2, requires_grad=True)
    with opscope.record(tmp_path, strict=True, engine=engine):
        with pytest.raises(opscope.CheckError, match=r"aten::add_\.Tensor wrote `self`") as raised:
            two_faults()
        assert raised.value.kind == "overlap"
        with pytest.raises(opscope.CheckError, match=r"aten::div\.Tensor made the first NaN"):
            x / x
        with pytest.raises(opscope.CheckError, match="SqrtBackward0"):
            root.sqrt().sum().backward()
        root.grad = None
        root.norm().backward()  # its formula masks the NaN that it makes
    assert kinds(tmp_path) == ["overlap", "nonfinite", "nonfinite"]


STRICT = """
    import torch
    x = torch.empty(3)
    y = x + 1
    print("went on")
"""


def test_strict_mode_ends_a_program_with_its_line(tmp_path):
    recording, done = run_program(tmp_path, STRICT, "--strict", status=1)
    assert done.stdout == "" and "CheckError: uninitialized_read" in done.stderr
    assert f'program.py", line {line_of(STRICT, "x + 1")}' in done.stderr
    cli("report", recording, "--fail-on", "uninitialized_read", status=1)


def train():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.Sequential(nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4), layer)
    optimizer, alive = torch.optim.AdamW(model.parameters()), []
    for _ in range(3):
        x = torch.from_numpy(torch.empty(2, 3, 8).normal_().numpy())
        output = model(x) + torch.zeros(8).expand(4, 8)
        assert output.data_ptr() % 64 == 0
        output.square().mean().backward()
        optimizer.step()
        references = [weakref.ref(tensor.untyped_storage()) for tensor in (x, output)]
        del x, output
        alive += [reference() is not None for reference in references]
    state = [tensor.tolist() for tensor in (*model.state_dict().values(), torch.get_rng_state())]
    return state, alive, [parameter._version for parameter in model.parameters()]


def test_checking_changes_no_result_random_state_or_lifetime(tmp_path):
    gc.disable()
    try:
        plain = train()
        with opscope.record(tmp_path, check=True):
            checked, outlives = train(), torch.arange(1000)
    finally:
        gc.enable()
    assert checked == plain and kinds(tmp_path) == []
    assert outlives.resize_(2000)[:1000].sum() == 499500  # its red zones go with it


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_torchs_own_operators_are_held_to_their_schemas(tmp_path):
    """Native code screens these, and Python hears of them only once they have run."""

    def writes(x):
        ctypes.memset(x.data_ptr(), 0, 4)
        return x.clone()

    def overruns(x):
        result = x.clone()
        ctypes.memset(result.data_ptr(), 0, result.nbytes + 4)
        return result

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in {"i0": writes, "sinc": overruns, "erfinv": lambda x: x[:]}.items():
            library.impl(name, kernel, "CPU")
        with opscope.record(tmp_path, check=True):
            torch.ones(300).i0(), torch.ones(300).sinc(), torch.ones(300).erfinv()
    found = [(f.kind, f.op) for f in opscope.load(tmp_path).report().findings]
    assert found == [
        ("undeclared_write", "aten::i0"),
        ("out_of_bounds", "aten::sinc"),
        ("undeclared_alias", "aten::erfinv"),
    ]


def test_ordinary_operators_never_reach_python(tmp_path):
    x, calls = torch.ones(8), []
    with opscope.record(tmp_path, check=True):
        for profile in (None, lambda frame, *_: calls.append(frame.f_code.co_filename)):
            sys.setprofile(profile)
            (x * x).relu()[:4].sub_(x[4:])
        sys.setprofile(None)
    assert calls and not [file for file in calls if "opscope/check" in file]


def train_compiled():
    torch.manual_seed(0)
    torch._dynamo.reset()
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
    loss_of = torch.compile(lambda x: model(x.mul_(2)).sqrt().sum(), backend="aot_eager")
    x = torch.randn(4, 3)
    loss = loss_of(x)
    loss.backward()
    state = (x, loss, *model.state_dict().values(), model[0].bias.grad, torch.get_rng_state())
    return repr([tensor.tolist() for tensor in state])


def test_running_a_compiled_graph_again_changes_no_result_or_random_state(tmp_path):
    with opscope.record(tmp_path, check=True):
        checked = train_compiled()
    assert checked == train_compiled()
    (finding,) = [f for f in opscope.load(tmp_path).report().findings if f.kind == "nonfinite"]
    assert finding.op == "aten::sqrt"


def test_a_nan_that_a_test_finds_is_reported_only_if_the_program_dies_of_it(tmp_path):
    def run(name, check):
        with opscope.record(tmp_path / name, check=True):
            check(torch.tensor([-1.0]).log().isnan().any())

    def refuse(found):
        assert not found

    run("goes on", bool)
    with pytest.raises(AssertionError):
        run("dies", refuse)
    assert "nonfinite" not in kinds(tmp_path / "goes on")
    assert "nonfinite" in kinds(tmp_path / "dies")


def test_what_cannot_be_seen_on_a_device_is_listed(tmp_path):
    with opscope.record(tmp_path, check=True):
        torch.ones(1)
    trace = load_trace(tmp_path)
    unseen = {"races between streams", "writes past a device's blocks"}
    assert unseen.isdisjoint(summarise(trace, Options()).not_analysed)
    trace.blocks = replace(trace.blocks, device=[trace.strings.add("cuda:0")] * len(trace.blocks))
    assert unseen <= summarise(trace, Options()).not_analysed.keys()


def test_damaged_notes_never_break_the_report(tmp_path):
    with opscope.record(tmp_path, check=True):
        two_faults(), two_faults()
    trace = load_trace(tmp_path)
    sound = list(trace.notes)
    junk = [None, -1, 2**70, 1.5, "x", [], [[None]], {}, {"site": 3}, [{"file": 1, "line": "x"}]]
    generator, kept = random.Random(0), 0

    def damage(value):
        if generator.random() < 0.02:
            return generator.choice(junk)
        if isinstance(value, dict):
            return {key: damage(item) for key, item in value.items()}
        return [damage(item) for item in value] if isinstance(value, list) else value

    for _ in range(40):
        trace.notes[:] = [note._replace(data=damage(note.data)) for note in sound]
        result = summarise(trace, Options())
        kept += len(result.findings)
        assert repr(result)
    assert 30 < kept < 80
