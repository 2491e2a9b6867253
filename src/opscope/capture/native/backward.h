// Follows the autograd engine, so that events in backward know their node and its forward site.
#pragma once

#include "callbacks.h"
#include "sites.h"

namespace opscope {

// The engine's span around a node also covers summing its gradients and freeing what it saved.
inline void open_engine_span(Thread& thread, const at::RecordFunction& function) {
  constexpr std::string_view kPrefix = "autograd::engine::evaluate_function";
  if (!strncmp(function.name(), kPrefix.data(), kPrefix.size()))
    thread.spans.push_back({&function, thread.backward, false});
}

inline void close_span(Thread& thread, const at::RecordFunction& function) {
  if (thread.spans.empty() || thread.spans.back().function != &function) return;
  thread.backward = thread.spans.back().outer;
  thread.spans.pop_back();
}

inline std::unique_ptr<at::ObserverContext> on_node_begin(const at::RecordFunction& function) {
  Thread* thread = current_thread();
  if (!thread) return nullptr;
  if (thread->spans.empty() || thread->spans.back().has_node)
    thread->spans.push_back({&function, thread->backward, true});
  thread->spans.back().has_node = true;
  std::string_view name = function.name();
  uint32_t& node = thread->node_names[hash_text(name)];
  if (!node) node = thread->recording.definitions.intern(kStrings, json_text(name));
  bool numbered = function.seqNr() >= 0;  // AccumulateGrad is not
  thread->backward = {node,
                      numbered ? forward_site(function.forwardThreadId(), function.seqNr()) : 0};
  return nullptr;
}

inline void on_node_end(const at::RecordFunction& function, at::ObserverContext*) {
  if (Thread* thread = current_thread()) close_span(*thread, function);
}

inline GlobalCallback g_node_callback(on_node_begin, on_node_end,
                                      at::RecordScope::BACKWARD_FUNCTION, false);

}  // namespace opscope
