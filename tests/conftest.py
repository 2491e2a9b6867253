import os

# Tests run side by side, each often with a process of its own: one thread each is quickest.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A fault inside the recorder must fail a test, where for a user it would only warn.
os.environ.setdefault("OPSCOPE_DEBUG", "1")


def pytest_ignore_collect(collection_path, config):
    """`pytest -m cuda` runs on machines that lack what the other tests import."""
    if config.getoption("markexpr") == "cuda" and collection_path.match("test_*.py"):
        return not collection_path.match("devices/test_cuda*.py") or None
    return None
