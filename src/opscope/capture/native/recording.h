// The state of the recording in progress, and of each thread in it.
#pragma once

#include <ATen/SequenceNumber.h>
#include <c10/core/StorageImpl.h>
#include <pthread.h>

#include <unordered_set>

#include "clock.h"
#include "definitions.h"
#include "device_state.h"
#include "schemas.h"
#include "shortcuts.h"
#include "writer.h"

namespace opscope {

// A storage whose memory no allocator reports. Its end is found by polling.
struct Polled {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  const void* address;
  uint64_t identity;  // of this storage at this address
  uint64_t key;
  uint64_t serial;
};

struct Level {
  std::atomic<int64_t> allocated{0};
  std::atomic<int64_t> peak{0};     // since the last step
  std::atomic<int64_t> highest{0};  // in the whole run
};

// Never deleted: a thread may be in the middle of an event when the recording stops.
struct Recording {
  Recording(const char* folder, uint64_t share_bytes, uint64_t spare_bytes)
      : log(folder, share_bytes, spare_bytes, [this] { return live(); }) {}

  std::vector<Block> live() {
    std::vector<Block> all = blocks.values(), placed = devices.placed.values();
    all.insert(all.end(), placed.begin(), placed.end());
    return all;
  }

  void release_memory() {
    definitions.clear();
    blocks.clear();
    devices.clear();
    modules.clear();
    codes.clear();
    polled_identities.clear();
    std::lock_guard guard(polled_mutex);
    polled = {};
    polled_storages.clear();
  }

  Log log;
  Definitions definitions{log};
  uint64_t clock_offset = 0;
  bool forked = false;
  std::unordered_set<uint64_t> inherited;  // addresses of the parent's polled blocks

  SharedMap<Block> blocks;
  std::atomic<uint64_t> serials{1};
  Level levels[256];
  DeviceState devices;

  std::mutex polled_mutex;
  std::vector<Polled> polled;
  FlatMap<uint32_t> polled_storages;  // how many storages share each block, by its serial
  SharedMap<bool> polled_identities;
  size_t next_polled = 0;
  std::atomic<bool> any_polled{false};

  SharedMap<uint32_t> modules;  // by the object's address
  SharedMap<bool> codes;        // the code objects that cached stacks depend on
  std::atomic<uint32_t> module_epoch{1}, code_epoch{1};
};

inline std::atomic<Recording*> g_recording{nullptr};

// Where another thread began the backward pass that this one works for.
struct Caller {
  uint32_t stack = 0;
  uint32_t scope = 0;
};

// The autograd node that a thread is running.
struct Backward {
  uint32_t node = 0;
  uint32_t forward_site = 0;
  Caller caller;
};

struct BackwardSpan {
  const void* function;
  Backward outer;
  bool has_node;
};

// The top-level operator in flight on a thread.
struct OpenOperator {
  const void* function = nullptr;
  const void* frame = nullptr;  // the Python frame that called it
  const Operator* info = nullptr;
  uint64_t began = 0;
  uint64_t sequence = 0;
  uint32_t site = 0;
  uint64_t inputs_seen = 0;  // a block from after this time is the operator's own
  bool opaque = false;       // it was given a tensor whose memory only nested operators reveal
};

struct KnownSite {
  uint32_t site, module;
  uint32_t module_epoch;  // at which the module's object was last seen to have that number
  const KnownSite* next = nullptr;  // the one that followed it last; it is only ever prefetched
};

struct Thread {
  explicit Thread(Recording& recording) : recording(recording), writer(recording.log) {}

  // Strictly increasing, so that times alone give the order of a thread's events.
  uint64_t now() {
    return last_time = std::max(clock.now() + recording.clock_offset, last_time + 1);
  }

  Recording& recording;
  Writer writer;
  Clock clock;
  uint64_t last_time = 0;
  uint64_t next_serial = 0, serial_limit = 0;
  uint32_t events_since_poll = 0;

  OpenOperator op;
  Shortcuts shortcuts;
  std::vector<Access> deferred;
  Backward backward;
  std::vector<BackwardSpan> spans;
  uint64_t torch_id = 0;
  uint64_t linked_sequence = 0;  // autograd nodes below it have their forward site
  uint32_t scope = 0;

  OperatorCache operators;
  FlatMap<KnownSite> sites;
  KnownSite* last_site = nullptr;  // in `sites`
  FlatMap<uint32_t> stacks, layouts, node_names, devices;
  uint32_t code_epoch = 0;
};

inline thread_local Thread* t_thread = nullptr;
inline thread_local int t_muted = 0;  // above 0, the operators that run are opscope's own
inline pthread_key_t g_thread_key;

inline void delete_thread(void* thread) {
  t_thread = nullptr;
  delete static_cast<Thread*>(thread);
}

[[gnu::noinline]] inline Thread* join(Recording& recording) {
  Thread* old = std::exchange(t_thread, new Thread(recording));
  t_thread->linked_sequence = at::sequence_number::peek();
  if (!t_muted) delete old;  // a callback further up the stack may still be using it
  pthread_setspecific(g_thread_key, t_thread);
  return t_thread;
}

// Null while nothing is being recorded.
[[gnu::always_inline]] inline Thread* current_thread() {
  Recording* recording = g_recording.load(std::memory_order_acquire);
  if (!recording) return nullptr;
  Thread* thread = t_thread;
  return thread && &thread->recording == recording ? thread : join(*recording);
}

}  // namespace opscope
