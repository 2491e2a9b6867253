"""The programs of tests/host/corpus.py that the usual run leaves out."""

import pytest
from host import corpus
from host.programs import record_all

pytestmark = pytest.mark.libraries

RUNS = {
    "ops": [name for name in corpus.SOURCES if name not in corpus.CORE],
    "memory": ["arrays", "malloc", "a_list_that_workers_copy", "cache_of_a_data_set"],
}


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return {
        level: record_all(
            tmp_path_factory.mktemp(level),
            {name: corpus.program(corpus.SOURCES[name]) for name in names},
            level,
        )
        for level, names in RUNS.items()
    }


@pytest.mark.parametrize(("level", "name"), [(lv, name) for lv in RUNS for name in RUNS[lv]])
def test_leaks_are_named_and_other_growth_gets_no_warning(recordings, level, name):
    corpus.check(recordings[level][name], name)
