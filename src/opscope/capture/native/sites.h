// Finds the site of an event: its stack, module and scope, and in backward its forward site.
#pragma once

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>

#include "python.h"

namespace opscope {

// Cached stacks are keyed by the addresses of code objects, which Python reuses.
inline destructor g_dealloc_code = nullptr;

inline void dealloc_code(PyObject* code) {
  Recording* recording = g_recording.load();
  if (recording && recording->codes.take(reinterpret_cast<uint64_t>(code))) ++recording->code_epoch;
  // torch.profiler points into the names of code that it has seen, without holding them. Those of a
  // module imported meanwhile are freed, and recording makes their memory likelier to be reused.
  if (recording && PyThreadState_Get()->c_profilefunc) {
    Py_INCREF(reinterpret_cast<PyCodeObject*>(code)->co_name);
    Py_INCREF(reinterpret_cast<PyCodeObject*>(code)->co_filename);
  }
  g_dealloc_code(code);
}

inline void watch_code_objects() {
  if (!g_dealloc_code) g_dealloc_code = std::exchange(PyCode_Type.tp_dealloc, dealloc_code);
}

inline void forget_stale_stacks(Thread& thread) {
  if (uint32_t epoch = thread.recording.code_epoch; epoch != thread.code_epoch) {
    thread.sites.clear();
    thread.last_site = nullptr;
    thread.stacks.clear();
    thread.code_epoch = epoch;
  }
}

inline uint32_t current_scope(const Thread& thread) {
  return thread.scope ? thread.scope : thread.backward.caller.scope;
}

// On a device's autograd thread, the thread's own frames go on top of those that called backward.
inline uint64_t stack_seed(const Thread& thread) {
  return kHashSeed + thread.backward.caller.stack * 0x9e3779b97f4a7c15;
}

// Gives the number of the innermost frame.
inline uint32_t define_stack(Thread& thread) {
  std::vector<frames::Frame> stack;
  frames::walk([&](frames::Frame frame) { stack.push_back(frame); });
  Definitions& definitions = thread.recording.definitions;
  uint64_t path = stack_seed(thread);
  uint32_t parent = thread.backward.caller.stack;
  for (auto frame = stack.rbegin(); frame != stack.rend(); ++frame) {
    auto code = reinterpret_cast<uint64_t>(frame->code);
    path = mix(mix(path, code), frame->instruction);
    uint32_t& node = thread.stacks[path | 1];
    if (!node) {
      thread.recording.codes.put(code, true);
      uint32_t file = definitions.intern(kStrings, frames::json_unicode(frame->code->co_filename));
      uint32_t name = definitions.intern(kStrings, frames::json_unicode(frame->code->co_name));
      uint32_t line = frames::line(*frame);
      node = definitions.intern(kFrames, json_numbers(std::array{parent, file, line, name}));
    }
    parent = node;
  }
  return parent;
}

[[gnu::noinline]] inline uint32_t define_site(Thread& thread, uint32_t module) {
  std::array fields{define_stack(thread), module, current_scope(thread), thread.backward.node,
                    thread.backward.forward_site};
  return thread.recording.definitions.intern(kSites, json_numbers(fields));
}

inline Request g_name_modules("modules");

// The site is new, or some module has been named or freed since it was last met.
[[gnu::noinline]] inline uint32_t renew_site(Thread& thread, uint64_t key, const void* object,
                                             Context context) {
  Recording& recording = thread.recording;
  auto address = reinterpret_cast<uint64_t>(object);
  // While a call's frame is torn down, its module may be gone already.
  bool may_name = context < Context::kFree;
  if (object && may_name && !recording.modules.find(address)) g_name_modules.make(context);
  uint32_t epoch = recording.module_epoch;
  uint32_t module = object ? recording.modules.find(address).value_or(0) : 0;
  thread.last_site = nullptr;  // the table may move
  forget_stale_stacks(thread);
  KnownSite* known = thread.sites.find(key);
  uint32_t site = known && known->module == module ? known->site : define_site(thread, module);
  thread.sites[key] = {site, module, module || !object || may_name ? epoch : 0};
  return site;
}

[[gnu::hot, gnu::noinline, gnu::flatten]] inline uint32_t find_site(Thread& thread,
                                                                    Context context) {
  // Whoever frees a CPU tensor must allow for the GIL being taken, as it is for one from NumPy.
  bool locked = context == Context::kLocked || context == Context::kLockedFree;
  if (frames::kNeedsGil && locked && !PyGILState_Check()) return thread.op.site;
  frames::Stack stack = read_stack(context);
  const void* module = stack.module.result();
  uint64_t around = mix(stack_seed(thread), current_scope(thread));
  around = mix(around, uint64_t{thread.backward.node} << 32 | thread.backward.forward_site);
  uint64_t key = mix(mix(around, reinterpret_cast<uint64_t>(module)), stack.hash) | 1;
  KnownSite* known = thread.sites.find(key);
  bool is_current = known && known->module_epoch == thread.recording.module_epoch &&
                    thread.code_epoch == thread.recording.code_epoch;
  if (!is_current) return renew_site(thread, key, module, context);
  // Kernels push the table out of the processor's cache, but programs loop.
  __builtin_prefetch(known->next);
  if (KnownSite* last = std::exchange(thread.last_site, known)) last->next = known;
  return known->site;
}

// Inside an operator the stack is the operator's, unless its kernel runs Python.
inline uint32_t current_site(Thread& thread, Context context) {
  if (!thread.op.function) return find_site(thread, context);
  bool may_look = !frames::kNeedsGil || context == Context::kOperator;
  return may_look && thread.op.frame != frames::innermost() ? find_site(thread, context)
                                                            : thread.op.site;
}

// The forward sites of recent autograd nodes, by the thread that made them and their number.
// Each entry holds 40 bits of that key beside the site, to detect that it was overwritten.
constexpr size_t kForwardSites = 1 << 18;
inline std::atomic<uint64_t> g_forward_sites[kForwardSites];

inline uint64_t node_key(uint64_t thread_id, uint64_t sequence) {
  return (sequence + thread_id * 0x9e3779b97f4a7c15) & kLow40;
}

// Gives `site` to this thread's nodes that have none yet, up to the number `next`.
inline uint64_t link_new_nodes(Thread& thread, uint32_t site,
                               uint64_t next = at::sequence_number::peek()) {
  if (next == thread.linked_sequence) return next;
  if (!thread.torch_id) thread.torch_id = at::RecordFunction::currentThreadId();
  for (uint64_t sequence = thread.linked_sequence; sequence < next; ++sequence) {
    uint64_t key = node_key(thread.torch_id, sequence);
    g_forward_sites[key % kForwardSites].store(key << 24 | site, std::memory_order_relaxed);
  }
  return thread.linked_sequence = next;
}

inline uint32_t forward_site(uint64_t thread_id, uint64_t sequence) {
  uint64_t key = node_key(thread_id, sequence);
  uint64_t entry = g_forward_sites[key % kForwardSites].load(std::memory_order_relaxed);
  return entry >> 24 == key ? entry & kMaxSite : 0;
}

inline void forget_forward_sites() {
  for (auto& entry : g_forward_sites) entry.store(0, std::memory_order_relaxed);
}

}  // namespace opscope
