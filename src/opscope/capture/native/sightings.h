// Device storages that an operator meets and no allocator has reported.
#pragma once

#include "polling.h"

namespace opscope::devices {

inline Request g_read_history("devices");

inline bool is_reserved(DeviceState& state, uint8_t device, uint64_t address) {
  std::lock_guard guard(state.reserved_mutex);
  auto segment = state.reserved.upper_bound({device, address});
  if (segment == state.reserved.begin()) return false;
  const Block& before = (--segment)->second;
  return before.device == device && address < before.address + before.size;
}

inline void add_sighting(Thread& thread, const Block& block) {
  DeviceState& state = thread.recording.devices;
  std::unique_lock lock(state.sightings_mutex);
  state.sightings.push_back({block, thread.op.opaque ? 0 : thread.op.inputs_seen});
  if (state.sightings.size() < state.sightings_due) return;
  lock.unlock();
  g_read_history.make(Context::kOperator);
}

// The caller fills in the address, size, device and origin.
inline Block observe(Thread& thread, c10::StorageImpl* storage, Block fresh) {
  DeviceState& state = thread.recording.devices;
  if (!state.by_history[uint8_t(storage->device_type())]) {
    // The allocator accounts for its own memory: a CUDA graph's outputs, or a second storage.
    if (is_reserved(state, fresh.device, fresh.address)) fresh.origin = kInherited;
    return polled_block(thread, storage, fresh);
  }
  fresh.origin = kObserved;
  uint64_t serial = thread.next_serial;
  Block block = polled_block(thread, storage, fresh);
  if (thread.next_serial != serial) add_sighting(thread, block);
  return block;
}

}  // namespace opscope::devices
