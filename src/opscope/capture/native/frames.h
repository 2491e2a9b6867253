// Reads the calling thread's Python stack.
//
// torch releases the GIL while it dispatches. A thread's own frames cannot change meanwhile, so on
// known CPython versions they are read directly. Any other takes the GIL and the public API.
#pragma once

#include <Python.h>
#include <frameobject.h>

#if PY_VERSION_HEX < 0x030F0000 && !defined(Py_GIL_DISABLED) && !defined(OPSCOPE_PORTABLE_STACKS)
#define OPSCOPE_DIRECT_STACKS 1
#if PY_VERSION_HEX >= 0x030B0000
#define Py_BUILD_CORE
#if PY_VERSION_HEX < 0x030E0000
#include <internal/pycore_frame.h>
#else
#include <internal/pycore_interpframe.h>
#endif
#undef Py_BUILD_CORE
#endif
#endif

#include "definitions.h"

namespace opscope::frames {

struct Frame {
  PyCodeObject* code;
  int instruction;  // its offset in bytes
};

// The code of `Module._wrapped_call_impl`, whose first local is the module being called.
inline PyCodeObject* g_module_call = nullptr;

#ifdef OPSCOPE_DIRECT_STACKS

constexpr bool kNeedsGil = false;

#if PY_VERSION_HEX < 0x030B0000
inline PyFrameObject* top(PyThreadState* state) { return state->frame; }
inline PyFrameObject* caller(PyFrameObject* frame) { return frame->f_back; }
inline PyObject* first_local(PyFrameObject* frame) { return frame->f_localsplus[0]; }
inline bool is_python(PyFrameObject*) { return true; }
inline Frame position(PyFrameObject* frame) { return {frame->f_code, 2 * frame->f_lasti}; }
#else
using Raw = _PyInterpreterFrame;
inline Raw* caller(Raw* frame) { return frame->previous; }
#if PY_VERSION_HEX < 0x030E0000
inline PyObject* first_local(Raw* frame) { return frame->localsplus[0]; }
#else
inline PyObject* first_local(Raw* frame) {
  _PyStackRef local = frame->localsplus[0];
  return PyStackRef_AsPyObjectBorrow(local);
}
#endif
inline bool is_python(Raw* frame) { return frame->owner <= FRAME_OWNED_BY_FRAME_OBJECT; }
#if PY_VERSION_HEX < 0x030D0000
inline Raw* top(PyThreadState* state) { return state->cframe->current_frame; }
inline Frame position(Raw* frame) { return {frame->f_code, 2 * _PyInterpreterFrame_LASTI(frame)}; }
#else
inline Raw* top(PyThreadState* state) { return state->current_frame; }
inline Frame position(Raw* frame) {
  return {_PyFrame_GetCode(frame), 2 * _PyInterpreterFrame_LASTI(frame)};
}
#endif
#endif

// Identifies the innermost frame for as long as it runs.
inline const void* innermost() {
  PyThreadState* state = PyGILState_GetThisThreadState();
  return state ? top(state) : nullptr;
}

// Visits the frames, innermost first, and gives the address of the innermost module being called.
template <class Visit>
const void* walk(Visit visit) {
  PyThreadState* state = PyGILState_GetThisThreadState();
  const void* module = nullptr;
  for (auto* frame = state ? top(state) : nullptr; frame; frame = caller(frame)) {
    if (!is_python(frame)) continue;
    Frame at = position(frame);
    if (at.code == g_module_call && !module) module = first_local(frame);
    visit(at);
  }
  return module;
}

#else

constexpr bool kNeedsGil = true;

inline const void* innermost() {
  if (!PyGILState_GetThisThreadState()) return nullptr;
  PyGILState_STATE gil = PyGILState_Ensure();
  int collecting = PyGC_Disable();  // the frame's object may have to be made
  const void* frame = PyEval_GetFrame();
  if (collecting) PyGC_Enable();
  PyGILState_Release(gil);
  return frame;
}

template <class Visit>
const void* walk(Visit visit) {
  if (!PyGILState_GetThisThreadState()) return nullptr;
  PyGILState_STATE gil = PyGILState_Ensure();
  PyObject *type, *value, *traceback;  // a tensor can be freed while an exception unwinds
  PyErr_Fetch(&type, &value, &traceback);
  int collecting = PyGC_Disable();
  const void* module = nullptr;
  for (PyFrameObject* frame = PyThreadState_GetFrame(PyThreadState_Get()); frame;) {
    PyCodeObject* code = PyFrame_GetCode(frame);
    if (code == g_module_call && !module) {
      PyObject* locals = PyObject_GetAttrString(reinterpret_cast<PyObject*>(frame), "f_locals");
      PyObject* self = locals ? PyMapping_GetItemString(locals, "self") : nullptr;
      module = self;
      Py_XDECREF(self);
      Py_XDECREF(locals);
    }
#if PY_VERSION_HEX < 0x030B0000
    visit(Frame{code, 2 * frame->f_lasti});
#else
    visit(Frame{code, PyFrame_GetLasti(frame)});
#endif
    Py_DECREF(code);
    PyFrameObject* back = PyFrame_GetBack(frame);
    Py_DECREF(frame);
    frame = back;
  }
  if (collecting) PyGC_Enable();
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(gil);
  return module;
}

#endif

// These read only immutable parts of a code object, so they need no GIL.
inline int line(Frame frame) {
  return std::max(PyCode_Addr2Line(frame.code, frame.instruction), 0);
}

inline std::string json_unicode(PyObject* text) {
  std::string out = "\"";
  for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(text); ++i)
    append_json_char(out, PyUnicode_READ_CHAR(text, i));
  return out + '"';
}

}  // namespace opscope::frames
