// Delivers operators to Python: capture/hooks/delivery.py is the other side.
#pragma once

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>

#include "lines.h"
#include "nan_reads.h"
#include "operands.h"
#include "operators.h"
#include "scans.h"
#include "screen.h"

namespace opscope::hooks {

inline PyObject *g_find_operator, *g_begin, *g_end, *g_node_begins, *g_find_tests, *g_late;
inline FlatMap<PyObject*> g_operators;  // ATen's, by name; it needs the GIL
inline std::unordered_set<std::string> g_torch_namespaces;
inline std::atomic<bool> g_nested{false};

struct Input {
  at::TensorBase tensor;  // a boxed kernel lets go of its arguments before the end
  uint16_t index;
  uint8_t role;
};

// An operator that was delivered and has not ended.
struct Open : at::ObserverContext {
  Open* outer;
  const void* frame;  // the Python frame that called it
  bool custom, opaque = false, wrapped = false;
  uint8_t output_role;
  int exceptions = std::uncaught_exceptions();
  const Operator* op;
  c10::SmallVector<c10::IValue, 4> arguments;
  c10::SmallVector<Input, 4> inputs;
  screen::Call screen;
  PyObject* call = nullptr;
};

inline thread_local Open* t_open = nullptr;
inline thread_local OperatorCache t_operators;

// A thread of torch's own pools must not wait for the GIL: its holder may be waiting for the pool.
inline bool may_run_python() {
  using c10::impl::TorchDispatchModeKey, c10::impl::TorchDispatchModeTLS;
  return !t_muted && Py_IsInitialized() && PyGILState_GetThisThreadState() &&
         !TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::FAKE);
}

// What ATen's own kernels call is their business. A custom operator's calls are the user's, and so
// are those that a tensor subclass makes from Python, or that DTensor makes on its shards from C++.
inline bool is_wanted() {
  if (!t_open) return true;
  return g_nested && (t_open->custom || t_open->wrapped ||
                      (t_open->opaque && t_open->frame != frames::innermost()));
}

// While one is alive, Python runs as for `InPython`, and an exception that it leaves is raised at
// the instruction after the operator.
class Delivery {
 public:
  explicit Delivery(bool may_raise) : may_raise_(may_raise), traced_(lines::installed()) {
#if PY_VERSION_HEX >= 0x030B0000
    if (traced_) PyThreadState_EnterTracing(PyThreadState_Get());
#endif
  }

  ~Delivery() {
#if PY_VERSION_HEX >= 0x030B0000
    if (traced_) PyThreadState_LeaveTracing(PyThreadState_Get());
#endif
    if (PyErr_Occurred()) lines::keep_error();
    if (may_raise_) lines::raise_kept();
  }

 private:
  InPython in_python_;
  bool may_raise_, traced_;
};

inline PyObject* describe_inputs(const Open& open) {
  PyObject* tuple = PyTuple_New(open.inputs.size());
  for (size_t i = 0; tuple && i < open.inputs.size(); ++i) {
    const auto& [tensor, index, role] = open.inputs[i];
    PyObject* operand = operands::describe(tensor.unsafeGetTensorImpl(), index, role);
    PyTuple_SET_ITEM(tuple, i, operand);
    if (!operand) Py_CLEAR(tuple);
  }
  return tuple;
}

inline PyObject* describe_outputs(const Open& open, const at::RecordFunction& function) {
  FlatMap<bool> given;
  for (const Input& input : open.inputs)
    if (auto* storage = operands::addressable_storage(input.tensor.unsafeGetTensorImpl()))
      given[reinterpret_cast<uint64_t>(storage)] = true;
  PyObject* list = PyList_New(0);
  for (size_t index = 0; index < function.outputs().size(); ++index) {
    auto add = [&](const c10::TensorImpl* tensor) {
      if (!list) return;
      auto storage = reinterpret_cast<uint64_t>(operands::addressable_storage(tensor));
      bool is_view = storage && tensor->numel_default() && given.find(storage);
      uint8_t role = is_view ? uint8_t{kView} : open.output_role;
      PyObject* operand = operands::describe(tensor, index, role);
      if (!operand || PyList_Append(list, operand)) Py_CLEAR(list);
      Py_XDECREF(operand);
    };
    for_each_tensor(function.outputs()[index], add);
  }
  return list;
}

inline PyObject* python_operator(const Operator& op) {
  if (PyObject** known = g_operators.find(op.name_hash)) return Py_NewRef(*known);
  PyObject* found = PyObject_CallFunction(g_find_operator, "s", op.name.c_str());
  if (found && op.built_in) g_operators[op.name_hash] = Py_NewRef(found);
  return found;
}

// What `screen` is to test of an operator. Each thread asks Python once.
inline uint8_t tests_of(const Operator& op) {
  thread_local FlatMap<uint8_t> t_tests;
  thread_local uint32_t t_epoch = 0;
  uint32_t epoch = screen::g_epoch.load(std::memory_order_relaxed);
  if (!epoch || !op.built_in) return screen::kDeliver;
  if (std::exchange(t_epoch, epoch) != epoch) t_tests.clear();
  if (uint8_t* known = t_tests.find(op.name_hash)) return *known;
  Delivery delivery(false);
  PyObject* described = python_operator(op);
  PyObject* tests = described ? PyObject_CallOneArg(g_find_tests, described) : nullptr;
  uint8_t found = tests && tests != Py_None ? PyLong_AsLong(tests) : long{screen::kDeliver};
  Py_XDECREF(described);
  Py_XDECREF(tests);
  return t_tests[op.name_hash] = found;
}

inline uint32_t site_now() {
  Thread* thread = current_thread();
  return thread ? current_site(*thread, Context::kOperator) : 0;
}

inline std::unique_ptr<at::ObserverContext> on_begin(const at::RecordFunction& function) {
  if (!is_wanted() || !may_run_python()) return nullptr;
  const Operator* op = t_operators.find(function);
  if (!op) return nullptr;
  auto open = std::make_unique<Open>();
  std::shared_ptr<const Operator> current;  // a library may have defined it again, differently
  if (!op->built_in) op = (current = describe_operator(*function.operator_schema())).get();
  open->custom = current && !g_torch_namespaces.count(op->name.substr(0, op->name.find(':')));
  open->frame = frames::innermost();
  open->output_role = op->output_role;
  c10::ArrayRef<const c10::IValue> arguments = function.inputs();
  open->arguments.assign(arguments.begin(), arguments.end());
  for (size_t index = 0; index < arguments.size(); ++index) {
    auto add = [&](c10::TensorImpl* tensor) {
      auto held =
          c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(tensor);
      open->inputs.push_back(
          {at::TensorBase(std::move(held)), uint16_t(index), op->role(arguments, index)});
      open->opaque |= operands::is_opaque(tensor);
      open->wrapped |= operands::is_opaque(tensor) && is_wrapper(tensor);
    };
    for_each_tensor(arguments[index], add);
  }
  open->outer = t_open;
  if (!open->outer) {
    open->screen.enter();
    Thread* thread = current_thread();
    if (open->screen.begin(tests_of(*op), thread && thread->backward.node, open->inputs)) {
      open->op = op;
      t_open = open.get();
      return open;
    }
  }
  uint32_t site = site_now();
  t_open = open.get();

  Delivery delivery(false);
  PyObject* described = python_operator(*op);
  PyObject* inputs = described && described != Py_None ? describe_inputs(*open) : nullptr;
  PyObject* outer = open->outer && open->outer->call ? open->outer->call : Py_None;
  if (inputs)
    open->call =
        PyObject_CallFunction(g_begin, "OOIOKO", described, inputs, site, outer, open.get(),
                              open->screen.beside_screened ? Py_True : Py_False);
  Py_XDECREF(described);
  Py_XDECREF(inputs);
  return open;
}

// A screened operator failed a test. It is delivered whole, with what was measured before it ran.
inline void deliver_late(Open& open, const at::RecordFunction& function, bool failed) {
  uint32_t site = site_now();
  Delivery delivery(!failed);
  auto measured = [&](const screen::Elements& input) {
    if (open.screen.is_ranged(input)) return Py_BuildValue("dd", input.range.low, input.range.high);
    return input.digest ? PyLong_FromUnsignedLongLong(input.digest) : Py_NewRef(Py_None);
  };
  PyObject* described = python_operator(*open.op);
  PyObject* inputs = described ? describe_inputs(open) : nullptr;
  PyObject* outputs = inputs ? describe_outputs(open, function) : nullptr;
  PyObject* before = outputs ? list_of(open.screen.inputs, measured) : nullptr;
  if (before)
    Py_XDECREF(PyObject_CallFunction(g_late, "OOIKOOO", described, inputs, site, &open, before,
                                     outputs, failed ? Py_True : Py_False));
  for (PyObject* made : {described, inputs, outputs, before}) Py_XDECREF(made);
}

inline void on_end(const at::RecordFunction& function, at::ObserverContext* context) {
  auto* open = static_cast<Open*>(context);
  if (!open) return;
  t_open = open->outer;
  if (!Py_IsInitialized()) return;
  bool failed = std::uncaught_exceptions() > open->exceptions;
  auto leave = c10::make_scope_exit([&] {
    if (!open->outer) open->screen.leave();
  });
  if (open->screen.screened) {
    if (failed || !open->screen.passes(function.outputs())) deliver_late(*open, function, failed);
    return;
  }
  Delivery delivery(!failed);
  if (!open->call) return;
  PyObject* inputs = describe_inputs(*open);
  PyObject* outputs = inputs ? describe_outputs(*open, function) : nullptr;
  if (outputs)
    Py_XDECREF(PyObject_CallFunction(g_end, "OOOO", open->call, inputs, outputs,
                                     failed ? Py_True : Py_False));
  Py_XDECREF(inputs);
  Py_XDECREF(outputs);
  Py_DECREF(open->call);
}

inline std::unique_ptr<at::ObserverContext> on_node(const at::RecordFunction&) {
  if (!may_run_python()) return nullptr;
  Delivery delivery(true);
  Py_XDECREF(PyObject_CallNoArgs(g_node_begins));
  return nullptr;
}

inline GlobalCallback g_callback(on_begin, on_end, at::RecordScope::FUNCTION, true);
inline GlobalCallback g_backward_callback(on_node, nullptr, at::RecordScope::BACKWARD_FUNCTION,
                                          false);

inline PyObject* set_up(PyObject*, PyObject* args) {
  PyObject* namespaces;
  if (!PyArg_ParseTuple(args, "O!OOOOOOOO!", &PyType_Type, &operands::g_operand_type,
                        &operands::g_make_layout, &g_find_operator, &g_begin, &g_end,
                        &g_node_begins, &g_find_tests, &g_late, &PyTuple_Type, &namespaces))
    return nullptr;
  Py_INCREF(args);  // for good
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(namespaces); ++i)
    g_torch_namespaces.insert(PyUnicode_AsUTF8(PyTuple_GET_ITEM(namespaces, i)));
  Py_RETURN_NONE;
}

inline PyObject* deliver(PyObject*, PyObject* args) {
  static uint32_t epochs = 0;
  int operators, nested, screened;
  if (!PyArg_ParseTuple(args, "ppp", &operators, &nested, &screened)) return nullptr;
  screen::restart(screened ? ++epochs : 0);
  g_nested = nested;
  g_callback.enable(operators);
  g_backward_callback.enable(nested);
  Py_RETURN_NONE;
}

inline PyObject* scalars(PyObject*, PyObject* handle) {
  return list_of(static_cast<Open*>(PyLong_AsVoidPtr(handle))->arguments, operands::scalar);
}

inline PyMethodDef g_methods[] = {
    {"set_up_hooks", set_up, METH_VARARGS},
    {"deliver", deliver, METH_VARARGS},
    {"attend", screen::attend, METH_VARARGS},
    {"scalars", scalars, METH_O},
    {"describe", operands::describe_impl, METH_O},
    {"tensor_at", operands::tensor_at, METH_VARARGS},
    {"follow_lines", lines::follow, METH_VARARGS},
    {"last_number_read", nan_reads::last_read, METH_NOARGS},
    {"digest", scans::digest, METH_O},
    {"extremes", scans::extremes, METH_O},
    {"count_pattern", scans::count_pattern, METH_VARARGS},
    {"read_block", while_recording<scans::read_block>, METH_VARARGS},
    {},
};

}  // namespace opscope::hooks
