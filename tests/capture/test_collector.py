"""opscope's threads look at the program's, and pause the collector, without harm to either."""

import pytest
from support import python, write_program

SETUP = """
    import gc, threading, time
    from opscope.capture import collector

    def descend(depth):
        return descend(depth - 1) if depth else time.sleep(0)

    gc.callbacks.append(lambda *_: time.sleep(1e-4))  # freeing a tensor lets others run too
    gc.set_threshold(5)
"""

AT_ONCE = """
    def look():
        for n in range(1500):
            descend(n % 20)
            assert threading.get_ident() not in collector.other_threads()
            if collector.pause():
                gc.enable()

    threads = [threading.Thread(target=look) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
"""

WHILE_IT_RETURNS = """
    def wider(depth, a=1, b=2, c=3, d=4):
        return wider(depth - 1) if depth else time.sleep(0)

    def work():
        while True:
            descend(20)
            wider(9)

    gc.set_threshold(1)
    threading.Thread(target=work, daemon=True).start()
    for n in range(500):
        (stack,) = collector.other_threads().values()
        assert stack[-1].f_code.co_name == "_bootstrap"
"""


@pytest.mark.parametrize("program", [AT_ONCE, WHILE_IT_RETURNS], ids=["at once", "as it returns"])
def test_looking_at_other_threads_does_no_harm(tmp_path, program):
    done = python(write_program(tmp_path, f"{SETUP}{program}    print(gc.isenabled())"))
    assert (done.stdout, done.stderr) == ("True\n", "")
