// Logs each top-level operator and the tensors that it touches.
#pragma once

#include <c10/core/GradMode.h>

#include "backward.h"
#include "nan_reads.h"
#include "values.h"

namespace opscope {

template <class Visit>
void for_each_input(const at::RecordFunction& function, const Operator& op, Visit visit) {
  c10::ArrayRef<const c10::IValue> inputs = function.inputs();
  for (size_t index = 0; index < inputs.size(); ++index) {
    auto with_role = [&](const c10::TensorImpl* tensor) { visit(tensor, op.role(inputs, index)); };
    for_each_tensor(inputs[index], with_role);
  }
}

// A subclass, sparse or vmap tensor shows its memory only to the operators that it runs in turn.
[[gnu::noinline]] inline void log_nested_inputs(Thread& thread,
                                                const at::RecordFunction& function) {
  const Operator* op = thread.operators.find(function);
  if (!op) return;
  for_each_input(function, *op, [&](const c10::TensorImpl* tensor, uint8_t role) {
    if (role > kUpdate || !plain_storage(tensor)) return;
    thread.writer.access(describe(thread, tensor, role).access);
  });
}

[[gnu::noinline]] inline void define_operator(Thread& thread, const Operator& op) {
  op.number = thread.recording.definitions.intern(kOperators, json_text(op.name));
}

inline void begin_operator(Thread& thread, const at::RecordFunction& function, const Operator& op) {
  __builtin_prefetch(&op);
  uint32_t site = find_site(thread, Context::kOperator);
  __builtin_prefetch(&growth::g_tracks[site % growth::kTracks]);
  if (!op.number) define_operator(thread, op);
  thread.op = {&function,    frames::innermost(),          &op,
               thread.now(), link_new_nodes(thread, site), site};
  thread.writer.begin(thread.op.began, op.number, site);
  thread.deferred.clear();
  for_each_input(function, op, [&](const c10::TensorImpl* tensor, uint8_t role) {
    Touched touched = describe(thread, tensor, role);
    thread.op.opaque |= touched.opaque;
    if (op.may_return_input) {
      thread.deferred.push_back(touched.access);  // only its outputs tell a view from a copy
    } else {
      thread.writer.access(touched.access);
    }
  });
  if (values::g_on) values::begin(thread, function, op);
  thread.op.inputs_seen = thread.last_time;
}

inline void end_operator(Thread& thread, const at::RecordFunction& function) {
  thread.shortcuts.undo();
  const OpenOperator& open = thread.op;
  bool copied = false;
  auto output = [&](const c10::TensorImpl* tensor) {
    Touched touched = describe(thread, tensor, open.info->output_role);
    bool fresh =
        touched.access.serial ? touched.allocated_at > open.inputs_seen : !open.info->returns_alias;
    if (!fresh && open.info->returns_written)
      return;  // already logged as the argument that it wrote
    if (!fresh) touched.access.role = kView;
    copied |= fresh;
    thread.deferred.push_back(touched.access);
  };
  for (const c10::IValue& value : function.outputs()) for_each_tensor(value, output);
  for (Access& access : thread.deferred) {
    if (access.role == kViewOrRead) access.role = copied ? kRead : kView;
    thread.writer.access(access);
  }
  if (values::g_on) values::end(thread, function, copied);
  bool built_graph =
      link_new_nodes(thread, open.site) != open.sequence && c10::GradMode::is_enabled();
  thread.writer.end(thread.now(), built_graph);
  uint32_t site = open.site;
  thread.op = {};
  if (built_graph) growth::on_graph_built(function, site);
  const auto& results = function.outputs();
  if (results.size() == 1 && results[0].isDouble())
    nan_reads::on_number(results[0].toDouble(), site);
  growth::after_operator();
  host::after_operator();
}

// The output of an in-place operator tells only how deep a graph has grown.
inline bool needs_outputs(const at::RecordFunction& function, const Operator& op) {
  if (!op.in_place) return true;
  bool known_to_autograd = false;
  for_each_input(function, op, [&](const c10::TensorImpl* tensor, uint8_t) {
    known_to_autograd |= tensor->autograd_meta() != nullptr;
  });
  return known_to_autograd && c10::GradMode::is_enabled();
}

[[gnu::hot]] inline std::unique_ptr<at::ObserverContext> on_operator_begin(
    const at::RecordFunction& function) {
  Thread* thread = current_thread();
  if (!thread) return nullptr;
  if (thread->op.function) {
    if (thread->op.opaque && !t_muted) log_nested_inputs(*thread, function);
  } else if (!t_muted) {
    const Operator* op = thread->operators.find(function);
    if (!op) return on_marker(*thread, function), nullptr;
    begin_operator(*thread, function, *op);
    if (!thread->op.opaque)
      thread->shortcuts.take(function, on_operator_begin, needs_outputs(function, *op));
  }
  return nullptr;
}

[[gnu::hot]] inline void on_operator_end(const at::RecordFunction& function, at::ObserverContext*) {
  Thread* thread = current_thread();
  if (!thread) return;
  thread->op.function == &function ? end_operator(*thread, function)
                                   : close_span(*thread, function);
}

inline GlobalCallback g_operator_callback(on_operator_begin, on_operator_end,
                                          at::RecordScope::FUNCTION, true);

}  // namespace opscope
