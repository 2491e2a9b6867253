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
#include <internal/pycore_frame.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#endif
#undef Py_BUILD_CORE
#endif
#endif

#include <utility>

#include "definitions.h"

namespace opscope::frames {

struct Frame {
  PyCodeObject* code;
  int instruction;  // its offset in bytes
};

// The code of `Module._wrapped_call_impl`, whose first local is the module being called.
inline PyCodeObject* g_module_call = nullptr;
// The code through which an FX graph is called. `torch.compile` runs such a graph in the place of
// the user's module, so one counts as the module being called only if there is no other.
inline PyCodeObject* g_graph_call = nullptr;

// Picks the innermost module from a stack's frames, which it is shown innermost first.
class ModuleSearch {
 public:
  // Whether this is a module's call that `found` should be told of.
  bool wants(const PyCodeObject* code) {
    if (std::exchange(just_found_, false) && code == g_graph_call)
      graph_ = std::exchange(module_, nullptr);
    return code == g_module_call && !module_;
  }

  void found(const void* module) { module_ = module, just_found_ = true; }
  bool is_undecided() const { return just_found_; }  // the next frame may show it to be a graph

  void add_callers(const ModuleSearch& outer) {
    if (module_) return;
    module_ = outer.module_;
    if (outer.graph_) graph_ = outer.graph_;
  }

  const void* result() const { return module_ ? module_ : graph_; }

 private:
  const void *module_ = nullptr, *graph_ = nullptr;
  bool just_found_ = false;
};

// A polynomial, so that the hash of a stack can be put together from those of two parts of it.
struct StackHash {
  void add(Frame frame) {
    auto code = reinterpret_cast<uint64_t>(frame.code);
#if PY_VERSION_HEX >= 0x030B0000
    value += weight * (code + frame.instruction);  // the instructions lie inside the code object
#else
    value += weight * mix(kHashSeed, code ^ uint64_t(frame.instruction) << 46);
#endif
    weight *= 0xd1342543de82ef95;
  }

  uint64_t value = 0, weight = 1;
};

struct Stack {
  uint64_t hash = 0;
  ModuleSearch module;
  uint32_t frames_read = 0;
};

#ifdef OPSCOPE_DIRECT_STACKS

constexpr bool kNeedsGil = false;

#if PY_VERSION_HEX < 0x030B0000
inline PyFrameObject* top(PyThreadState* state) { return state->frame; }
inline PyFrameObject* caller(PyFrameObject* frame) { return frame->f_back; }
inline PyObject* first_local(PyFrameObject* frame) { return frame->f_localsplus[0]; }
inline bool is_python(PyFrameObject*) { return true; }
inline Frame position(PyFrameObject* frame) { return {frame->f_code, 2 * frame->f_lasti}; }
inline PyFrameObject* call_object(PyFrameObject* frame) { return frame->f_gen ? nullptr : frame; }
using Raw = PyFrameObject;
#else
using Raw = _PyInterpreterFrame;
inline PyFrameObject* call_object(Raw* frame) {
  return frame->owner == FRAME_OWNED_BY_THREAD ? frame->frame_obj : nullptr;
}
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
  ModuleSearch module;
  for (auto* frame = state ? top(state) : nullptr; frame; frame = caller(frame)) {
    if (!is_python(frame)) continue;
    Frame at = position(frame);
    if (module.wants(at.code)) module.found(first_local(frame));
    visit(at);
  }
  return module.result();
}

// While a plain function runs, its callers stand still, so they need be read only once. A frame's
// address cannot tell one call from the next, but its object can: that is made for one call, with
// 1 in `f_trace_lines`. Python takes any other number there for true as well, so a 2 marks an
// object whose callers are known. A generator's callers change, and it is never marked.
struct KnownCallers {
  const PyFrameObject* object;
  uint64_t hash;
  ModuleSearch module;
};

constexpr char kUnmarked = 1, kMarked = 2;
constexpr uint32_t kAlwaysRead = 8;  // the innermost frames seldom last
constexpr int kMarksAtOnce = 16;
inline constinit thread_local KnownCallers t_known_callers[256] = {};

inline Stack read_from(Raw* frame, int marks_left);

[[gnu::noinline]] inline Stack callers_of(Raw* frame, PyFrameObject* object, int marks_left) {
  size_t slot = reinterpret_cast<uint64_t>(object) * 0x9e3779b97f4a7c15 >> 56;
  KnownCallers& known = t_known_callers[slot];
  if (object->f_trace_lines == kMarked && known.object == object) return {known.hash, known.module};
  Stack callers = read_from(caller(frame), marks_left - 1);
  known = {object, callers.hash, callers.module};
  object->f_trace_lines = kMarked;
  return callers;
}

inline Stack read_from(Raw* frame, int marks_left) {
  Stack stack;
  StackHash hash;
  for (; frame; frame = caller(frame)) {
    if (!is_python(frame)) continue;
    Frame at = position(frame);
    if (stack.module.wants(at.code)) stack.module.found(first_local(frame));
    hash.add(at);
    PyFrameObject* object = ++stack.frames_read > kAlwaysRead ? call_object(frame) : nullptr;
    if (object && object->f_trace_lines >= kUnmarked && marks_left &&
        !stack.module.is_undecided()) {
      Stack callers = callers_of(frame, object, marks_left);
      hash.value += hash.weight * callers.hash;
      stack.module.add_callers(callers.module);
      break;
    }
  }
  stack.hash = hash.value;
  return stack;
}

inline Stack read() {
  PyThreadState* state = PyGILState_GetThisThreadState();
  return read_from(state ? top(state) : nullptr, kMarksAtOnce);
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
  ModuleSearch module;
  for (PyFrameObject* frame = PyThreadState_GetFrame(PyThreadState_Get()); frame;) {
    PyCodeObject* code = PyFrame_GetCode(frame);
    if (module.wants(code)) {
      PyObject* locals = PyObject_GetAttrString(reinterpret_cast<PyObject*>(frame), "f_locals");
      PyObject* self = locals ? PyMapping_GetItemString(locals, "self") : nullptr;
      module.found(self);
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
  return module.result();
}

inline Stack read() {
  StackHash hash;
  ModuleSearch module;
  module.found(walk([&](Frame frame) { hash.add(frame); }));
  return {hash.value, module};
}

#endif

// Python makes a frame's object only when it is asked for it. This needs the GIL.
inline void make_objects() {
  for (PyFrameObject* frame = PyThreadState_GetFrame(PyThreadState_Get()); frame;)
    Py_SETREF(frame, PyFrame_GetBack(frame));
}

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
