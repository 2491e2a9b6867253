import gc
import threading
import weakref

import pytest
import torch

from opscope.capture.live_objects import instances, tracked_objects


class Wanted:
    pass


@pytest.mark.parametrize("listing", [tracked_objects, lambda: instances((Wanted,))])
def test_another_threads_unfinished_tuple_is_left_alone(listing):
    halfway, listed, results, wanted = threading.Event(), threading.Event(), [], Wanted()

    def items():
        yield 1
        halfway.set()
        listed.wait()

    thread = threading.Thread(target=lambda: results.append(tuple(items())))
    thread.start()
    halfway.wait()
    try:
        objects = listing()
    finally:
        listed.set()
    thread.join()
    assert results == [(1,)]
    assert any(each is wanted for each in objects)


@pytest.mark.parametrize("threads", [0, 1])
@pytest.mark.parametrize("generations", [(), (0, 1)])
def test_a_listing_leaves_no_cycle_behind(threads, generations):
    done = threading.Event()
    for _ in range(threads):
        threading.Thread(target=done.wait).start()
    gc.disable()
    try:
        wanted = Wanted()
        alive = weakref.ref(wanted)
        assert id(wanted) in map(id, tracked_objects(generations))
        assert instances((Wanted,))
        del wanted
        assert alive() is None
    finally:
        gc.enable()
        done.set()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("listing", [tracked_objects, lambda: instances((torch.Tensor,))])
def test_backward_may_free_what_it_saved_while_a_listing_lasts(listing):
    weight = torch.ones(8, requires_grad=True)
    loss = (weight * torch.ones(8)).sum()
    objects = listing()
    loss.backward()
    assert id(weight) in map(id, objects)
