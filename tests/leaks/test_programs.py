"""Real programs, against the lines, holders and sizes that their sources show."""

from importlib.util import find_spec

import pytest
from corpus import HEALTHY, LEAKY, LIBRARIES

import opscope

ALL = (*LEAKY, *HEALTHY)
# With no operators, or fewer of the engine's signals.
SOME = (
    *("closure", "hook_for_each_batch", "object_cycle", "list_of_losses", "sum_in_place"),
    *("validation_in_epochs", "statistic_in_each_layer", "retained_hidden_state", "numpy_base"),
    *("healthy_collected_outputs", "healthy_actor_waits_for_critic", "healthy_unbounded_replay"),
    *("healthy_truncated_backpropagation", "healthy_quasi_newton_history", "healthy_ensemble"),
    "healthy_copies_of_slices",
)


def warnings(recording):
    return [f for f in opscope.load(recording).report().findings if f.severity != "advice"]


def check(folder, name):
    found = warnings(folder / name)
    if name not in LEAKY:
        assert found == []
        return
    program = LEAKY[name]
    (finding,) = found
    assert (finding.kind, finding.location.line) == (program.kind, program.line)
    assert program.holder in finding.holder
    assert finding.remedy
    if program.bytes_per_step is not None:
        assert finding.bytes_per_step == pytest.approx(program.bytes_per_step, rel=0.05)


@pytest.mark.parametrize("name", ALL)
def test_default_recording(record_all, name):
    check(record_all(ALL), name)


@pytest.mark.parametrize("name", SOME)
@pytest.mark.parametrize("options", [{"level": "memory"}, {"engine": "python"}], ids=str)
def test_with_less_detail(record_all, options, name):
    check(record_all(SOME, **options), name)


@pytest.mark.parametrize("name", LIBRARIES)
def test_other_libraries_loops(record_all, name):
    if not (find_spec("transformers") and find_spec("lightning")):
        pytest.skip("needs transformers and lightning")
    check(record_all(tuple(LIBRARIES)), name)
