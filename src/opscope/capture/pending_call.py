"""Have the main thread call a function between two of its bytecodes, without the engine."""

from __future__ import annotations

import sys
from collections.abc import Callable
from ctypes import PYFUNCTYPE, c_void_p, py_object, pythonapi
from operator import attrgetter

_thread_state = PYFUNCTYPE(c_void_p)(("PyThreadState_Get", pythonapi))
if sys.version_info >= (3, 11):
    _suspend_tracing = PYFUNCTYPE(None, c_void_p)(("PyThreadState_EnterTracing", pythonapi))
    _resume_tracing = PYFUNCTYPE(None, c_void_p)(("PyThreadState_LeaveTracing", pythonapi))
else:
    _suspend_tracing = _resume_tracing = id


class PendingCall:
    """Python makes the call by testing this object's truth.

    Unlike a ctypes callback, that lets a KeyboardInterrupt through to the program.
    """

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        # Python 3.11 never gets past a traced function's entry if a call is queued while another
        # runs. So tracing is suspended first, by iterators that run no Python function.
        self._calls = map(self._call, map(_suspend_tracing, iter(_thread_state, None)))
        pythonapi.Py_IncRef(py_object(self))  # for good: it may stay queued for any length of time

    __bool__ = property(attrgetter("_calls.__next__"))

    def queue(self) -> bool:
        """False if Python's queue is full."""
        return not pythonapi.Py_AddPendingCall(pythonapi.PyObject_IsTrue, py_object(self))

    def _call(self, _: object) -> bool:
        try:
            self._function()
        finally:
            _resume_tracing(_thread_state())
        return False
