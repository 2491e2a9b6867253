"""Real programs, against the lines, holders and sizes that their sources show."""

from functools import cache

import pytest
from corpus import FIXED, GROWING, HEALTHY, LEAKY, ORIGINALS, PROGRAMS

import opscope

# Those whose verdicts ask most of the source. `make test-libraries` renames the rest.
SPELLED = (
    *("only_counted", "arrays_named_like_others", "numpy_base", "logging_handler", "tensor_hook"),
    *("removed_only_on_success", "through_a_helper", "released_after_an_inner_loop"),
    *("arrays_for_later", "healthy_collected_arrays", "healthy_evicts_at_a_size_in_bytes"),
    *("healthy_subclass_that_evicts", "healthy_replay_before_learning_starts"),
    "healthy_unroll_then_plain_call",
)
ALL = (*ORIGINALS, *FIXED, *(f"renamed_{name}" for name in SPELLED))
OTHERS = tuple(f"renamed_{name}" for name in ORIGINALS if name not in SPELLED)
# With no operators, or fewer of the engine's signals.
SOME = (
    *("closure", "hook_for_each_batch", "object_cycle", "list_of_losses", "sum_in_place"),
    *("validation_in_epochs", "statistic_in_each_layer", "retained_hidden_state", "numpy_base"),
    *("healthy_collected_outputs", "healthy_actor_waits_for_critic", "healthy_unbounded_replay"),
    *("healthy_truncated_backpropagation", "healthy_quasi_newton_history", "healthy_ensemble"),
    "healthy_copies_of_slices",
)


@cache
def findings(recording):
    """All but the advice on waste."""
    found = opscope.load(recording).report().findings
    return [f for f in found if f.severity != "advice" or f.kind == "growth"]


def check(folder, name):
    found, program = findings(folder / name), ORIGINALS[name]
    if name in HEALTHY:
        assert [finding for finding in found if finding.severity != "advice"] == []
        return None
    (finding,) = [f for f in found if f.kind != "growth" or name in GROWING]
    assert (finding.kind, finding.location.line) == (program.kind, program.line("# edit"))
    assert program.holder in finding.holder
    assert finding.remedy
    assert program.remedy in finding.remedy
    if program.bytes_per_step is not None:
        assert finding.bytes_per_step == pytest.approx(program.bytes_per_step, rel=0.05)
    return finding


@pytest.mark.parametrize("name", [*LEAKY, *HEALTHY])
def test_default_recording(record_all, name):
    check(record_all(ALL), name)


@pytest.mark.parametrize("name", GROWING)
def test_growth_that_is_read_is_advice_with_the_line_that_reads(record_all, name):
    finding = check(record_all(ALL), name)
    assert finding.severity == "advice"
    assert [r.line for r in finding.related if r.role == "read"] == [GROWING[name].line("# read")]


@pytest.mark.parametrize("name", FIXED)
def test_the_remedy_ends_the_growth(record_all, name):
    assert FIXED[name].source != ORIGINALS[name.removeprefix("fixed_")].source
    assert findings(record_all(ALL) / name) == []


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n in SPELLED else pytest.mark.libraries) for n in ORIGINALS],
)
def test_other_names_give_the_same_verdicts(record_all, name):
    def verdicts(name):
        folder = record_all(OTHERS if name in OTHERS else ALL)
        return [(f.kind, f.bytes_per_step) for f in findings(folder / name)]

    assert "def train(" not in PROGRAMS[f"renamed_{name}"].source
    assert verdicts(f"renamed_{name}") == verdicts(name)


@pytest.mark.parametrize("name", SOME)
@pytest.mark.parametrize("options", [{"level": "memory"}, {"engine": "python"}], ids=str)
def test_with_less_detail(record_all, options, name):
    check(record_all(SOME, **options), name)
