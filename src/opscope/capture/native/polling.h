// Blocks that no allocator reports: NumPy's, shared memory, mapped files and devices without an
// adapter. Their deleters identify them to torch and cannot be swapped, so their storages are held
// weakly and polled.
#pragma once

#include "blocks.h"

namespace opscope {

inline const void* storage_address(c10::StorageImpl* storage) {
  return storage->_mutable_data_ptr_no_checks().get();
}

// Needs `polled_mutex`. Gives whether the entry was removed.
inline bool poll_one(Thread& thread, size_t index) {
  Recording& recording = thread.recording;
  Polled& entry = recording.polled[index];
  // A strong reference could turn out to be the last, and run the storage's deleter here.
  if (!entry.storage.expired() &&
      storage_address(entry.storage._unsafe_get_target()) == entry.address)
    return false;
  recording.polled_identities.take(entry.identity);
  if (!--recording.polled_storages[entry.serial]) {
    recording.polled_storages.take(entry.serial);
    std::optional<Block> block = recording.blocks.with(entry.key, [&](auto& map) {
      Block* found = map.find(entry.key);
      return found && found->serial == entry.serial ? map.take(entry.key) : std::nullopt;
    });
    if (block) log_free(thread, *block, 0);
  }
  std::swap(entry, recording.polled.back());
  recording.polled.pop_back();
  return true;
}

// Looks at the newest storages, which are the likeliest to have gone, and at some others in turn.
[[gnu::noinline]] inline void poll(Thread& thread, size_t most = 32) {
  Recording& recording = thread.recording;
  thread.events_since_poll = 0;
  if (!recording.any_polled.load(std::memory_order_relaxed)) return;
  std::lock_guard guard(recording.polled_mutex);
  size_t older = recording.polled.size() - std::min(most, recording.polled.size());
  for (size_t index = recording.polled.size(); index > older;) poll_one(thread, --index);
  for (size_t count = std::min(most, older); count && !recording.polled.empty(); --count) {
    recording.next_polled %= recording.polled.size();
    recording.next_polled += !poll_one(thread, recording.next_polled);
  }
  recording.any_polled = !recording.polled.empty();
}

// Often enough that a peak seldom includes a block that has gone.
inline void poll_before_allocating(Thread& thread, size_t size) {
  if (size >= 1 << 16 || ++thread.events_since_poll >= 32) poll(thread);
}

// The polled block of this storage, which is added if it is new.
inline Block polled_block(Thread& thread, c10::StorageImpl* storage, Block fresh) {
  Recording& recording = thread.recording;
  uint64_t key = block_key(fresh.address, fresh.device);
  uint64_t identity = mix(mix(kHashSeed, reinterpret_cast<uint64_t>(storage)), key) | 1;
  if (recording.polled_identities.find(identity)) {
    if (auto block = recording.blocks.find(key)) return *block;
  }
  fresh.site = fresh.origin == kEarlier ? 0 : current_site(thread, Context::kLocked);
  poll(thread);
  // Not under the lock: a second strong reference can make torch take the GIL.
  c10::weak_intrusive_ptr weak(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
  std::lock_guard guard(recording.polled_mutex);
  // A caching allocator reuses an address before polling has come round to its last owner.
  for (size_t index = recording.blocks.find(key) ? recording.polled.size() : 0; index--;)
    if (recording.polled[index].key == key) poll_one(thread, index);
  // Several storages can share one block, as when an array goes through `from_numpy` twice.
  std::optional<Block> shared = recording.blocks.find(key);
  Block block = shared && shared->size >= fresh.size ? *shared : add_block(thread, fresh);
  recording.polled.push_back(
      {std::move(weak), storage_address(storage), identity, key, block.serial});
  recording.polled_identities.put(identity, true);
  ++recording.polled_storages[block.serial];
  recording.any_polled = true;
  if (!shared) growth::on_allocation(thread, block);
  return block;
}

}  // namespace opscope
