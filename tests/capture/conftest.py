import contextlib
import gc
import importlib
import itertools

import pytest

import opscope


@pytest.fixture(params=["native", "python"])
def engine(request):
    return request.param


class Recorded:
    """A recording made in this process, to query once it has stopped."""

    def __init__(self, path):
        self.path = path

    def rows(self, query):
        return [tuple(row) for row in opscope.load(self.path).sql(query)]

    def column(self, query):
        return [value for (value,) in self.rows(query)]

    def report(self):
        return opscope.load(self.path).report()


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Each recording walks the heap, which is slow with all that earlier tests have imported."""
    importlib.import_module("torch._dynamo")
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def record(tmp_path, engine):
    numbers = itertools.count()

    @contextlib.contextmanager
    def recording(**options):
        gc.collect()  # what earlier tests left must not be freed in the middle of this one
        path = tmp_path / f"run{next(numbers)}"
        with opscope.record(path, engine=engine, **options):
            yield Recorded(path)

    return recording
