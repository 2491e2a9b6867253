"""opscope's threads look at the program's, and pause the collector, without harm to either."""

import pytest
from support import python, write_program

PROGRAM = """
    import gc, sys, threading, time
    from opscope.capture import collector

    def descend(depth):
        return descend(depth - 1) if depth else time.sleep(0)

    def look():
        for n in range(500):
            descend(n % 20)
            stacks = collector.other_threads()
            assert threading.get_ident() not in stacks
            assert stacks[threading.main_thread().ident][-1].f_code.co_name == "<module>"
            if collector.pause():
                gc.enable()

    gc.callbacks.append(lambda *_: time.sleep(1e-4))  # freeing a tensor lets others run too
    gc.set_threshold(5)
    threads = [threading.Thread(target=look) for _ in range(int(sys.argv[1]))]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        descend(20)
        (lambda *others: descend(9))(*range(30))  # its frames lie across the others'
    print(gc.isenabled())
"""


@pytest.mark.parametrize("lookers", [1, 3])
def test_threads_that_look_at_each_other_come_to_no_harm(tmp_path, lookers):
    done = python(write_program(tmp_path, PROGRAM), lookers)
    assert (done.stdout, done.stderr) == ("True\n", "")
