// Wraps the CPU allocator. The wrap is never destroyed, as storages keep pointers to it: between
// recordings it passes their calls through.
#pragma once

#include <c10/core/CPUAllocator.h>

#include "polling.h"
#include "redzones.h"

namespace opscope {

inline c10::Allocator* g_inner_allocator = nullptr;
inline c10::DeleterFnPtr g_inner_deleter = nullptr;

// Also given pointers that the wrap never allocated, such as oneDNN's older buffers.
[[gnu::hot, gnu::flatten]] inline void release(void* data) {
  if (!data) return;
  if (Thread* thread = current_thread())
    remove_block(*thread, reinterpret_cast<uint64_t>(data), Context::kFree);
  g_inner_deleter(redzones::release(data));
}

struct RecordingAllocator final : c10::Allocator {
  [[gnu::hot, gnu::flatten]] c10::DataPtr allocate(size_t size) override {
    Thread* thread = current_thread();
    if (!thread) return own(g_inner_allocator->raw_allocate(size));
    c10::DataPtr data;
    try {
      data = own(redzones::allocate(*g_inner_allocator, size));
    } catch (...) {
      if (!t_muted) on_out_of_memory(*thread, 0, size, -1, 0, Context::kAllocation);
      throw;
    }
    if (size && !t_muted) {
      Block block{.address = reinterpret_cast<uint64_t>(data.get()), .size = size};
      poll_before_allocating(*thread, size);
      on_allocation(*thread, block, Context::kAllocation);
    }
    return data;
  }

  // The context must equal the data, and there must be a raw deleter, or oneDNN aborts.
  static c10::DataPtr own(void* data) { return {data, data, release, c10::DeviceType::CPU}; }
  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t size) const override {
    g_inner_allocator->copy_data(to, from, size);
  }
};

inline RecordingAllocator* g_allocator = nullptr;

inline c10::Allocator* g_original_allocator = nullptr;

// `deepcopy` and `torch.load` ask for the default allocator by name, and c10 cannot replace that
// one. Like the wrap it is only a pointer to its virtual table, so it can be given the wrap's,
// while a copy of it does the allocating.
inline void make_default_allocator_like(c10::Allocator* model) {
  static_assert(sizeof(RecordingAllocator) == sizeof(void*));
  if (g_original_allocator != c10::GetDefaultCPUAllocator()) return;
  static void* copy;
  if (g_inner_allocator == g_original_allocator) {
    memcpy(&copy, static_cast<void*>(g_original_allocator), sizeof copy);
    g_inner_allocator = reinterpret_cast<c10::Allocator*>(&copy);
  }
  memcpy(static_cast<void*>(g_original_allocator), static_cast<void*>(model), sizeof copy);
}

// If the program uses an allocator that cannot be wrapped, its storages are polled.
inline void wrap_allocator() {
  if (!g_allocator) {
    g_inner_allocator = g_original_allocator = c10::GetCPUAllocator();
    g_inner_deleter = g_inner_allocator->raw_deleter();
    if (!g_inner_deleter) return;
    g_allocator = new RecordingAllocator;
  }
  if (c10::GetCPUAllocator() != g_original_allocator) return;
  c10::SetCPUAllocator(g_allocator);
  make_default_allocator_like(g_allocator);
}

// oneDNN frees through whichever allocator is current, and only the wrap knows about red zones.
inline void unwrap_allocator() {
  if (!g_allocator || c10::GetCPUAllocator() != g_allocator || redzones::g_registry) return;
  make_default_allocator_like(g_inner_allocator);
  c10::SetCPUAllocator(g_original_allocator);
}

// Routes the free of a block that bypassed the wrap through it. False for any other kind of memory.
inline bool take_over(c10::StorageImpl* storage) {
  c10::DataPtr& data = storage->_mutable_data_ptr_no_checks();
  if (!g_allocator || data.get() != data.get_context()) return false;
  if (data.get_deleter() != release && !data.compare_exchange_deleter(g_inner_deleter, release))
    return false;
  if (storage->allocator() == g_inner_allocator) storage->set_allocator(g_allocator);
  return true;
}

}  // namespace opscope
