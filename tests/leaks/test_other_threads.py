"""A search for holders is safe beside threads that change autograd's graph."""

import threading
import time

import pytest
import torch
from support import python, write_program
from torch.utils.checkpoint import checkpoint

import opscope
from opscope.capture import lifecycle
from opscope.capture.holders import find_holders
from opscope.capture.holders.autograd import Autograd
from opscope.capture.holders.schedule import Schedule

# A finalizer of a saved tensor runs while torch still points at what it is destroying.
HALF_FREED = """
    import sys, threading, weakref, torch, opscope
    from opscope.capture import lifecycle
    from opscope.capture.holders import autograd, find_holders

    def search():
        find_holders(lifecycle.current, (torch.Tensor,), lambda _: True)
        print("searched")

    def search_on_another_thread():
        thread = threading.Thread(target=search)
        thread.start()
        thread.join()

    autograd._DRAIN_SECONDS = 0.01
    with opscope.record(sys.argv[1]):
        for free in (torch.Tensor.backward, torch.Tensor.detach_, torch.detach_):
            for finalizer in (search, search_on_another_thread):
                saved = torch.ones(())
                weakref.finalize(saved, finalizer)
                loss = torch.ones((), requires_grad=True) * saved
                del saved
                free(loss)
"""


def test_a_half_freed_graph_is_not_read(tmp_path):
    done = python(write_program(tmp_path, HALF_FREED), tmp_path / "run")
    assert (done.stdout, done.stderr) == ("searched\n" * 6, "")


def test_a_backward_pass_waits_for_the_search_to_end():
    engine, weight = torch.autograd.Variable._execution_engine, torch.ones((), requires_grad=True)
    thread = threading.Thread(target=(weight * 2).backward)
    with Autograd(None) as autograd:
        thread.start()
        thread.join(0.1)
        assert (autograd.is_readable, weight.grad) == (True, None)
    thread.join()
    assert (weight.grad, torch.autograd.Variable._execution_engine) == (2, engine)


@pytest.mark.parametrize("engine", ["native", "python"])
def test_graphs_are_found_beside_threads_that_are_always_in_backward(tmp_path, monkeypatch, engine):
    # Only one search at a time reads the graph, and three threads at a line look like growth.
    monkeypatch.setattr(Schedule, "on_growth", lambda _: None)

    def train():
        while not done.is_set():
            weight = torch.ones((), requires_grad=True)
            weight.register_hook(lambda _: (began.set(), time.sleep(0.01))[1])
            checkpoint(torch.sin, weight, use_reentrant=True).backward()

    began, done = threading.Event(), threading.Event()
    loss = torch.ones(7, requires_grad=True) * torch.ones(3, 7)
    threads = [threading.Thread(target=train) for _ in range(3)]
    with opscope.record(tmp_path / "run", engine=engine):
        try:
            for thread in threads:
                thread.start()
            began.wait()
            found = find_holders(
                lifecycle.current, (torch.Tensor,), lambda t: t.shape == (3, 7) and t is not loss
            )
        finally:
            done.set()
            for thread in threads:
                thread.join()
    assert [note.path for note, _ in found] == ["loss -> grad_fn -> MulBackward0 -> saved tensor"]
