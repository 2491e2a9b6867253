// Calls from the hot path back into Python, which are rare and must not disturb the program.
#pragma once

#include "frames.h"
#include "recording.h"

namespace opscope {

// How far a callback may go from where it stands.
enum class Context {
  kOperator,    // it may take the GIL
  kAllocation,  // a kernel may hold a lock that a thread with the GIL is waiting for
  kLocked,      // under a device allocator's lock: it must not run Python
  kFree,        // in a destructor: it must not run Python, and frames may be half torn down
  kLockedFree,  // both of the last two
};

inline PyObject* g_set_eval_frame = nullptr;  // TorchDynamo's switch
inline PyObject* g_serve = nullptr;           // takes the name of a request
inline PyObject* g_impl_address = nullptr;    // gives the address of a tensor's TensorImpl
inline unsigned long g_main_thread = 0;

// Makes the program raise the exception that is set, as soon as it runs Python again.
inline void raise_in_program() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  auto raise = [](void* pending) {
    auto* error = static_cast<PyObject*>(pending);
    PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error)), error);
    Py_DECREF(error);
    return -1;
  };
  unsigned long thread = PyThread_get_thread_ident();
  if (thread != g_main_thread || Py_AddPendingCall(raise, value)) {
    PyThreadState_SetAsyncExc(thread, type);  // other threads can only be given a class
    Py_XDECREF(value);
  }
  Py_XDECREF(type);
  Py_XDECREF(traceback);
}

// While one is alive the thread holds the GIL, the collector and TorchDynamo are off, and its
// operators are neither recorded nor hooked. An exception left set, as by Ctrl-C, goes on to the
// program.
class InPython {
 public:
  InPython() : gil_(PyGILState_Ensure()), collecting_(PyGC_Disable()) {
    PyErr_Fetch(&type_, &value_, &traceback_);
    dynamo_ = PyObject_CallOneArg(g_set_eval_frame, Py_None);
    if (!dynamo_) PyErr_Clear();
    ++t_muted;
  }
  InPython(const InPython&) = delete;

  ~InPython() {
    if (PyErr_Occurred()) raise_in_program();
    --t_muted;
    if (dynamo_ && dynamo_ != Py_None) Py_XDECREF(PyObject_CallOneArg(g_set_eval_frame, dynamo_));
    Py_XDECREF(dynamo_);
    PyErr_Restore(type_, value_, traceback_);
    if (collecting_) PyGC_Enable();
    PyGILState_Release(gil_);
  }

 private:
  PyGILState_STATE gil_;
  int collecting_;
  PyObject *dynamo_, *type_, *value_, *traceback_;
};

// Asks the recording's Python side to do something: now where that is safe, and otherwise on the
// main thread when it next runs Python.
class Request {
 public:
  explicit constexpr Request(const char* name) : name_(name) {}
  explicit constexpr Request(void (*action)()) : action_(action) {}

  [[gnu::noinline]] void make(Context context) {
    if (t_muted) return;
    if (context == Context::kOperator || (context == Context::kAllocation && cannot_deadlock())) {
      serve();
    } else if (!queued_.exchange(true) && Py_AddPendingCall(serve_queued, this)) {
      queued_ = false;
    }
  }

 private:
  static bool cannot_deadlock() {
    PyThreadState* state = PyGILState_GetThisThreadState();
    return state && (PyGILState_Check() || (!state->next && !state->prev));
  }

  static int serve_queued(void* pending) {
    auto* request = static_cast<Request*>(pending);
    request->queued_ = false;
#if PY_VERSION_HEX >= 0x030B0000
    // Python 3.11 never gets past a traced function's entry if a call is queued while another runs.
    PyThreadState_EnterTracing(PyThreadState_Get());
    request->serve();
    PyThreadState_LeaveTracing(PyThreadState_Get());
#else
    request->serve();
#endif
    return 0;
  }

  void serve() {
    if (!g_recording) return;
    InPython in_python;
    if (action_) return action_();
    Py_XDECREF(PyObject_CallFunction(g_serve, "s", name_));
  }

  const char* name_ = nullptr;
  void (*action_)() = nullptr;
  std::atomic<bool> queued_{false};
};

inline Request g_make_frame_objects(frames::make_objects);

// Once reading a deep stack has cost enough, its frames get the objects by which it is remembered.
[[gnu::noinline]] inline void on_deep_stack(uint32_t frames_read, Context context) {
  constexpr uint32_t kWorthObjects = 50'000;
  static thread_local uint32_t total;
  if ((total += frames_read) < kWorthObjects) return;
  total = 0;
  g_make_frame_objects.make(context);
}

inline frames::Stack read_stack(Context context) {
  constexpr uint32_t kDeep = 24;
  frames::Stack stack = frames::read();
  if (stack.frames_read > kDeep) on_deep_stack(stack.frames_read, context);
  return stack;
}

// Makes a module function that does nothing, and gives None, between recordings.
template <PyObject* (*Function)(Thread&, PyObject*)>
PyObject* while_recording(PyObject*, PyObject* args) {
  Thread* thread = current_thread();
  if (!thread) Py_RETURN_NONE;
  try {
    return Function(*thread, args);
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
}

// The fields of capture/engine.py's `Block`.
inline PyObject* block_tuple(const Block& block) {
  return Py_BuildValue("KKKKIIIbb", block.serial, block.address, block.size, block.time, block.site,
                       block.category, block.module, block.device, block.origin);
}

template <class Items, class Convert>
PyObject* list_of(const Items& items, Convert convert) {
  PyObject* list = PyList_New(items.size());
  for (size_t i = 0; list && i < items.size(); ++i) {
    PyObject* item = convert(items[i]);
    PyList_SET_ITEM(list, i, item);
    if (!item) Py_CLEAR(list);
  }
  return list;
}

// The layout of torch's Python objects changes, so Python is asked for a tensor's TensorImpl until
// an answer has shown which word holds it.
inline PyTypeObject* g_tensor_base = nullptr;
inline size_t g_impl_word = 0;

inline void learn_impl_word(PyObject* tensor, void* impl) {
  PyTypeObject* base = Py_TYPE(tensor);
  while (base->tp_base != &PyBaseObject_Type) base = base->tp_base;
  void **first = reinterpret_cast<void**>(tensor), **end = first + base->tp_basicsize / sizeof impl;
  if (void** found = std::find(first, end, impl); found != end) {
    g_tensor_base = base;
    g_impl_word = found - first;
  }
}

// A converter for "O&".
inline int parse_tensor(PyObject* tensor, void* result) {
  void*& impl = *static_cast<void**>(result);
  if (g_tensor_base && PyObject_TypeCheck(tensor, g_tensor_base)) {
    impl = reinterpret_cast<void**>(tensor)[g_impl_word];
    return 1;
  }
  PyObject* address = PyObject_CallOneArg(g_impl_address, tensor);
  if (!address) return 0;
  impl = PyLong_AsVoidPtr(address);
  Py_DECREF(address);
  learn_impl_word(tensor, impl);
  return 1;
}

}  // namespace opscope
