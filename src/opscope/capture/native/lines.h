// Follows a thread from line to line, and raises an exception right after an operator.
//
// Both use the interpreter's tracer, in C: a tracer written in Python copies each frame's locals,
// which would keep tensors alive. Neither displaces a debugger's or a coverage tool's tracer.
#pragma once

#include "python.h"

namespace opscope::lines {

inline PyObject* g_followed_files = nullptr;  // a mapping from a file's name to a bool
inline thread_local PyObject* t_on_line = nullptr;
inline thread_local PyObject* t_error = nullptr;
inline thread_local PyObject* t_stepped_frame = nullptr;

inline int trace(PyObject*, PyFrameObject* frame, int event, PyObject*);

inline bool installed() { return PyThreadState_Get()->c_tracefunc == trace; }

inline bool install() {
  if (!PyThreadState_Get()->c_tracefunc) PyEval_SetTrace(trace, nullptr);
  return installed();
}

inline void remove_if_idle() {
  if (!t_on_line && !t_error && installed()) PyEval_SetTrace(nullptr, nullptr);
}

inline int set_error(PyObject* error) {
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error)), error);
  Py_DECREF(error);
  return -1;
}

inline void stop_stepping() {
  if (t_stepped_frame) PyObject_SetAttrString(t_stepped_frame, "f_trace_opcodes", Py_False);
  Py_CLEAR(t_stepped_frame);
}

// Keeps the exception that is set for `raise_kept`. The first one wins.
inline void keep_error() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  if (traceback) PyException_SetTraceback(value, traceback);
  if (!t_error) std::swap(t_error, value);
  Py_XDECREF(type);
  Py_XDECREF(value);
  Py_XDECREF(traceback);
}

// RecordFunction swallows exceptions, so the caller's next instruction is made to raise instead.
inline void raise_kept() {
  if (!t_error || t_stepped_frame) return;
  auto* frame = reinterpret_cast<PyObject*>(PyEval_GetFrame());
  if (frame && (installed() || !PyThreadState_Get()->c_tracefunc)) {
    t_stepped_frame = Py_NewRef(frame);
    PyObject_SetAttrString(frame, "f_trace_opcodes", Py_True);
    PyEval_SetTrace(trace, nullptr);
    return;
  }
  if (frame && PyThread_get_thread_ident() != g_main_thread) {
    set_error(std::exchange(t_error, nullptr));
    return raise_in_program();
  }
  // The main thread raises it a little later, and so it does for a device's backward thread.
  auto raise = [](void* pending) {
    auto* error = static_cast<PyObject*>(pending);
    if (!t_muted) return set_error(error);
    Py_XSETREF(t_error, error);
    return 0;
  };
  if (!Py_AddPendingCall(raise, t_error)) t_error = nullptr;
}

inline int trace(PyObject*, PyFrameObject* frame, int event, PyObject*) {
  if (t_muted || event == PyTrace_EXCEPTION || event == PyTrace_CALL) return 0;
  // A deeper frame may be a finalizer's, whose exceptions are only printed.
  if (t_error && reinterpret_cast<PyObject*>(frame) == t_stepped_frame) {
    PyObject* error = std::exchange(t_error, nullptr);
    stop_stepping();
    remove_if_idle();
    return set_error(error);
  }
  if (!t_on_line || (event != PyTrace_LINE && event != PyTrace_RETURN)) return 0;
  PyCodeObject* code = PyFrame_GetCode(frame);
  Py_DECREF(code);  // the frame holds it
  if (PyDict_GetItem(g_followed_files, code->co_filename) == Py_False) return 0;
  InPython in_python;
  PyObject* on_line = Py_NewRef(t_on_line);
  Py_XDECREF(PyObject_CallFunction(on_line, "Oi", frame, event == PyTrace_RETURN));
  Py_DECREF(on_line);
  return 0;
}

// Takes a function of a frame and whether it is returning, or None, and a dict in which files to
// leave out are False. Gives whether this thread is now followed.
inline PyObject* follow(PyObject*, PyObject* args) {
  PyObject *on_line, *files;
  if (!PyArg_ParseTuple(args, "OO!", &on_line, &PyDict_Type, &files)) return nullptr;
  Py_XSETREF(g_followed_files, Py_NewRef(files));
  Py_XSETREF(t_on_line, on_line != Py_None && install() ? Py_NewRef(on_line) : nullptr);
  remove_if_idle();
  return PyBool_FromLong(t_on_line != nullptr);
}

}  // namespace opscope::lines
