"""opscope's threads look at the program's, and pause the collector, without harm to either."""

from support import python, write_program

AT_ONCE = """
    import gc, threading, time
    from opscope.capture import collector

    def descend(depth):
        return descend(depth - 1) if depth else time.sleep(0)

    def look():
        for n in range(1500):
            descend(n % 20)
            assert threading.get_ident() not in collector.other_threads()
            if collector.pause():
                gc.enable()

    gc.callbacks.append(lambda *_: time.sleep(1e-4))  # freeing a tensor lets others run too
    gc.set_threshold(5)
    threads = [threading.Thread(target=look) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    print(gc.isenabled())
"""

DEEP = """
    import gc, threading, time
    from opscope.capture import collector

    def descend(depth):
        return descend(depth - 1) if depth else (arrived.set(), time.sleep(1000))

    arrived, collections = threading.Event(), []
    threading.Thread(target=descend, args=[500], daemon=True).start()
    arrived.wait()
    gc.callbacks.append(lambda phase, _: collections.append(phase))
    gc.set_threshold(50)
    gc.collect()
    collections.clear()
    (stack,) = collector.other_threads().values()
    print(collections.count("start") <= 1, sum(f.f_code is descend.__code__ for f in stack))
"""


def test_threads_that_look_at_once_neither_hang_nor_leave_the_collector_off(tmp_path):
    done = python(write_program(tmp_path, AT_ONCE))
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_nothing_is_collected_part_way_through_a_stack(tmp_path):
    assert python(write_program(tmp_path, DEEP)).stdout == "True 501\n"
