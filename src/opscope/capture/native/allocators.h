// Logs the events of a device's caching allocator as they happen, under its lock.
#pragma once

#include "device_events.h"
#include "sightings.h"
#include "workspaces.h"

namespace opscope::devices {

// A segment of this size that the thread reserves is wholly opscope's own, and is not logged.
inline thread_local uint64_t t_own_segment_bytes = 0;

// The default stream is 0, and the others count up from it.
inline uint16_t stream_number(DeviceState& state, uint64_t stream) {
  if (!stream) return 0;
  return state.streams.with(stream, [&](auto& numbers) {
    uint16_t& number = numbers[stream];
    return number ? number : number = ++state.stream_count;
  });
}

inline void note(Thread& thread, const std::string& kind, const std::string& fields) {
  std::string time = std::to_string(thread.now());
  thread.recording.log.define("[\"note\",\"" + kind + "\"," + time + ",0,{" + fields + "}]\n");
}

inline std::string field(const std::string& name, uint64_t value) {
  return json_text(name) + ":" + std::to_string(value);
}

// Needs `reserved_mutex`.
inline void add_segment(Thread& thread, Segment added) {
  add_block(thread, added);
  thread.recording.devices.reserved[{added.device, added.address}] = added;
  if (added.pool)
    note(thread, "pool", field("serial", added.serial) + "," + field("pool", added.pool));
}

// Ends what is reserved between two addresses. Needs `reserved_mutex`.
inline void release_range(Thread& thread, uint8_t device, uint64_t begin, uint64_t end) {
  auto& reserved = thread.recording.devices.reserved;
  auto at = reserved.upper_bound({device, begin});
  if (at != reserved.begin()) --at;
  std::vector<Segment> kept;
  while (at != reserved.end() && at->first < std::pair(device, end)) {
    Segment segment = at->second;
    uint64_t segment_end = segment.address + segment.size;
    if (segment.device != device || segment_end <= begin) {
      ++at;
      continue;
    }
    at = reserved.erase(at);
    thread.recording.blocks.take(block_key(segment.address, device, true));
    thread.writer.free(thread.now(), segment.serial, 0);
    for (auto [from, to] : {std::pair(segment.address, begin), std::pair(end, segment_end)}) {
      if (from >= to) continue;
      kept.push_back(segment);
      kept.back().address = from;
      kept.back().size = to - from;
    }
  }
  for (const Segment& rest : kept) add_segment(thread, rest);
}

inline void reserve(Thread& thread, const Segment& segment) {
  DeviceState& state = thread.recording.devices;
  std::lock_guard guard(state.reserved_mutex);
  release_range(thread, segment.device, segment.address, segment.address + segment.size);
  add_segment(thread, segment);
}

inline void allocate(Thread& thread, uint64_t key, Block& block) {
  on_allocation(thread, block, Context::kLocked);
  if (workspaces::could_be_one(block.size) && workspaces::recognise(thread, key, block))
    note(thread, "workspace", field("serial", block.serial));
}

inline void log_event(Thread& thread, const Event& event, uint8_t device) {
  DeviceState& state = thread.recording.devices;
  uint64_t key = block_key(event.address, device);
  Block block{.address = event.address, .size = event.size, .device = device};
  block.stream = stream_number(state, event.stream);
  switch (event.action) {
    case Action::kAllocate:
      if (!t_muted) allocate(thread, key, block);
      break;
    case Action::kRequestFree:  // the free itself may come in the middle of some other allocation
      state.free_sites.put(key, current_site(thread, Context::kLockedFree));
      break;
    case Action::kFree: {
      uint32_t site = state.free_sites.take(key).value_or(0);
      if (auto freed = thread.recording.blocks.take(key)) log_free(thread, *freed, site);
      if (workspaces::could_be_one(event.size)) workspaces::on_free(state, key);
      break;
    }
    case Action::kReserve:
      if (event.size == t_own_segment_bytes) break;
      [[fallthrough]];
    case Action::kMap:
      block.origin = event.action == Action::kMap ? kMappedRange : kSegment;
      block.site = current_site(thread, Context::kLocked);
      if (block.size) reserve(thread, {block, event.pool});
      break;
    case Action::kRelease: {
      std::lock_guard guard(state.reserved_mutex);
      release_range(thread, device, event.address, event.address + event.size);
      break;
    }
    case Action::kOutOfMemory:
      if (t_muted) break;
      on_out_of_memory(thread, device, event.size, event.address, block.stream, Context::kLocked);
      if (event.pool) note(thread, "oom_detail", field("pool", event.pool));
  }
}

inline void report(const Event* event) noexcept try {
  Thread* thread = current_thread();
  if (!thread) return;
  DeviceState& state = thread->recording.devices;
  uint8_t device =
      device_number(*thread, c10::Device(c10::DeviceType(event->device_type), event->device_index));
  std::unique_lock seeding(state.seeding_mutex, std::defer_lock);
  if (state.seeding && event->action != Action::kRequestFree) {
    seeding.lock();
    bool segment = event->action > Action::kFree;
    state.changed_while_seeding.insert(block_key(event->address, device, segment));
  }
  log_event(*thread, *event, device);
} catch (...) {  // an exception would leave the allocator half-way through a change
}

// Adds a block or a segment from a snapshot, unless another thread has changed it since.
// Needs `seeding_mutex`.
inline void seed(Thread& thread, Segment block) {
  uint64_t key = block_key(block.address, block.device, is_segment(block.origin));
  if (!block.size || thread.recording.devices.changed_while_seeding.count(key)) return;
  std::optional<Block> known = thread.recording.blocks.find(key);
  if (known && !known->polled) return;
  is_segment(block.origin) ? reserve(thread, block) : void(add_block(thread, block));
}

inline Reporter g_reporter{report};

}  // namespace opscope::devices
