"""opscope works on the main thread between two bytecodes, also under a debugger or a profiler."""

import pytest
import support

# A second call is queued while the first runs, as the host sampler's timer does.
LEAK = """
    import ctypes, sys, threading, time, torch

    def keep_queueing():
        while True:
            ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyErr_CheckSignals, None)
            time.sleep(0.001)

    def tracer(frame, event, argument):
        seen.add(frame.f_code.co_name)

    def last():
        pass

    kept, seen = [], set()
    threading.Thread(target=keep_queueing, daemon=True).start()
    sys.setswitchinterval(0.0005)
    sys.settrace(tracer)
    for _ in range(60):
        kept.append(torch.ones(100_000))
    last()
    assert "last" in seen
"""

QUEUES_ITSELF = """
    import sys
    from opscope.capture.pending_call import PendingCall

    def again():
        calls.append(1)
        if len(calls) < 3:
            pending.queue()

    calls, seen, pending = [], [], PendingCall(again)
    sys.{}(lambda frame, event, _: seen.append(frame.f_code.co_name))
    pending.queue()
    while len(calls) < 3:
        pass
    (lambda: None)()
    assert "<lambda>" in seen
"""


def test_a_traced_program_ends_and_its_leak_is_found(tmp_path):
    recording, _ = support.run_program(tmp_path, LEAK, "-q", timeout=120)
    (finding,) = support.report(recording)["findings"]
    assert (finding["kind"], finding["holder"].partition("[")[0]) == ("leak", "kept")


@pytest.mark.parametrize("install", ["settrace", "setprofile"])
def test_a_pending_call_can_queue_another_and_tracing_goes_on(tmp_path, install):
    support.python(support.write_program(tmp_path, QUEUES_ITSELF.format(install)), timeout=60)
