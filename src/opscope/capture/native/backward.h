// Follows the autograd engine, so that events in backward know their node and its forward site.
#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>

#include "callbacks.h"
#include "sites.h"

namespace opscope {

// A device's nodes run on a thread of its own, which has none of the caller's frames. torch does
// hand that thread the caller's debug info, so this travels there, under a kind that it never uses.
struct BackwardCall : c10::DebugInfoBase {
  const Recording* recording;
  const Thread* thread;
  Caller caller;
};

inline PyMethodDef g_run_backward;
inline PyCFunctionWithKeywords g_torchs_run_backward = nullptr;

inline PyObject* run_backward(PyObject* engine, PyObject* args, PyObject* kwargs) {
  Thread* thread = current_thread();
  if (!thread) return g_torchs_run_backward(engine, args, kwargs);
  forget_stale_stacks(*thread);
  auto call = std::make_shared<BackwardCall>();
  call->recording = &thread->recording;
  call->thread = thread;
  call->caller = {define_stack(*thread), current_scope(*thread)};
  c10::DebugInfoGuard guard(c10::DebugInfoKind::TEST_INFO_2, std::move(call));
  return g_torchs_run_backward(engine, args, kwargs);
}

// Every backward pass goes through one method of torch's. It is wrapped below Python, where neither
// a traceback nor TorchDynamo sees a change. Call it with the GIL held.
inline void watch_backward_calls() {
  if (g_torchs_run_backward) return;
  PyObject* torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch._C");
  PyObject* type = torch ? PyObject_GetAttrString(torch, "_ImperativeEngine") : nullptr;
  PyObject* method = type ? PyObject_GetAttrString(type, "run_backward") : nullptr;
  if (method && Py_IS_TYPE(method, &PyMethodDescr_Type)) {
    PyMethodDef*& definition = reinterpret_cast<PyMethodDescrObject*>(method)->d_method;
    if (definition->ml_flags == (METH_VARARGS | METH_KEYWORDS)) {
      using Function = void (*)();
      g_torchs_run_backward = PyCFunctionWithKeywords(Function(definition->ml_meth));
      g_run_backward = *definition;
      g_run_backward.ml_meth = PyCFunction(Function(run_backward));
      definition = &g_run_backward;
    }
  }
  PyErr_Clear();
  Py_XDECREF(method);
  Py_XDECREF(type);
}

inline void open_span(Thread& thread, const at::RecordFunction& function) {
  thread.spans.push_back({&function, thread.backward, false});
  c10::DebugInfoBase* info = c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::TEST_INFO_2);
  if (!info || typeid(*info) != typeid(BackwardCall)) return;
  auto* call = static_cast<BackwardCall*>(info);
  if (call->thread != &thread && call->recording == &thread.recording)
    thread.backward.caller = call->caller;
}

// Takes the events that have no schema, and so are not operators.
inline void on_marker(Thread& thread, const at::RecordFunction& function) {
  constexpr std::string_view kEvaluate = "autograd::engine::evaluate_function";
  if (!strncmp(function.name(), kEvaluate.data(), kEvaluate.size())) {
    // This span around a node also covers summing its gradients and freeing what it saved.
    open_span(thread, function);
  } else if (function.seqNr() >= 0) {
    // A custom Function's `apply`, which is about to make the node of that number.
    link_new_nodes(thread, find_site(thread, Context::kOperator), function.seqNr() + 1);
  }
}

inline void close_span(Thread& thread, const at::RecordFunction& function) {
  if (thread.spans.empty() || thread.spans.back().function != &function) return;
  thread.backward = thread.spans.back().outer;
  thread.spans.pop_back();
}

inline std::unique_ptr<at::ObserverContext> on_node_begin(const at::RecordFunction& function) {
  Thread* thread = current_thread();
  if (!thread) return nullptr;
  if (thread->spans.empty() || thread->spans.back().has_node) open_span(*thread, function);
  thread->spans.back().has_node = true;
  std::string_view name = function.name();
  uint32_t& node = thread->node_names[hash_text(name)];
  if (!node) node = thread->recording.definitions.intern(kStrings, json_text(name));
  bool numbered = function.seqNr() >= 0;  // AccumulateGrad is not
  thread->backward.node = node;
  thread->backward.forward_site =
      numbered ? forward_site(function.forwardThreadId(), function.seqNr()) : 0;
  return nullptr;
}

inline void on_node_end(const at::RecordFunction& function, at::ObserverContext*) {
  if (Thread* thread = current_thread()) close_span(*thread, function);
}

inline GlobalCallback g_node_callback(on_node_begin, on_node_end,
                                      at::RecordScope::BACKWARD_FUNCTION, false);

}  // namespace opscope
