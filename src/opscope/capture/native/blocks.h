// The table of live blocks, and the events that change it.
#pragma once

#include "growth.h"
#include "host.h"
#include "sites.h"

namespace opscope {

inline uint64_t block_key(uint64_t address, uint8_t device, bool segment = false) {
  return address ^ uint64_t{device} << 55 ^ uint64_t { segment } << 63;
}

// The log's number for a device. The CPU is 0.
inline uint8_t device_number(Thread& thread, c10::Device device) {
  if (device.is_cpu()) return 0;
  uint32_t& number = thread.devices[std::hash<c10::Device>{}(device) + 1];
  if (!number) [[unlikely]]
    number = thread.recording.definitions.intern(kDevices, json_text(device.str()));
  return number;
}

// Gives the new level, or -1 for a block that does not count.
inline int64_t change_level(Recording& recording, const Block& block, int64_t change) {
  if (block.origin == kInherited || is_segment(block.origin)) return -1;
  Level& level = recording.levels[block.device];
  int64_t now = level.allocated.fetch_add(change, std::memory_order_relaxed) + change;
  int64_t peak = level.peak.load(std::memory_order_relaxed);
  while (now > peak && !level.peak.compare_exchange_weak(peak, now, std::memory_order_relaxed)) {}
  host::on_level(block, change, now);
  return now;
}

inline void log_free(Thread& thread, const Block& block, uint32_t site) {
  change_level(thread.recording, block, -block.size);
  thread.writer.free(thread.now(), block.serial, site);
  growth::on_free(block);
}

constexpr uint64_t kSerialsAtOnce = 1024;

// Its address is in use again, so it was freed unseen.
[[gnu::noinline]] inline void log_stale(Thread& thread, const Block& stale, uint64_t time) {
  change_level(thread.recording, stale, -stale.size);
  thread.writer.free(time, stale.serial, 0);
  growth::on_free(stale);
}

// The caller fills in the address, size, site, device, origin and stream, and this the rest. To
// copy a block whose fields were just stored stalls the processor, so the hot path copies it only
// once.
inline Block& add_block(Thread& thread, Block& block) {
  if (thread.next_serial == thread.serial_limit) {
    thread.next_serial = thread.recording.serials.fetch_add(kSerialsAtOnce);
    thread.serial_limit = thread.next_serial + kSerialsAtOnce;
  }
  block.serial = thread.next_serial++ & kLow40;
  block.time = thread.now();
  uint64_t key = block_key(block.address, block.device, is_segment(block.origin));
  Block stale;
  if (thread.recording.blocks.with(key, [&](auto& map) { return map.replace(key, block, stale); }))
    log_stale(thread, stale, block.time);
  int64_t level = change_level(thread.recording, block, block.size);
  thread.writer.alloc(block);
  // Of equal peaks the latest counts, so that a steady run keeps no old volume.
  std::atomic<int64_t>& highest = thread.recording.levels[block.device].highest;
  if (level >= highest.load(std::memory_order_relaxed)) {
    highest.store(level, std::memory_order_relaxed);
    thread.writer.note_peak(block.device);
  }
  return block;
}

inline void remove_block(Thread& thread, uint64_t key, Context context) {
  Block block;
  if (thread.recording.blocks.with(key, [&](auto& map) { return map.take(key, block); }))
    log_free(thread, block, current_site(thread, context));
}

// An allocator's own report of a new block.
inline void on_allocation(Thread& thread, Block& block, Context context) {
  block.site = current_site(thread, context);
  if (!thread.op.function) link_new_nodes(thread, block.site);
  growth::on_allocation(thread, add_block(thread, block));
}

[[gnu::noinline]] inline void on_out_of_memory(Thread& thread, uint8_t device, uint64_t size,
                                               int64_t device_free, uint16_t stream,
                                               Context context) {
  int64_t site = current_site(thread, context), time = thread.now(), tid = syscall(SYS_gettid);
  std::array<int64_t, 7> fields{time, site, tid, device, int64_t(size), device_free, stream};
  thread.recording.log.define("[\"oom\"," + json_numbers(fields) + "]\n");
}

// A category whose number is odd is the user's label, which no other replaces.
inline void tag_block(Thread& thread, uint64_t key, uint32_t category, uint32_t module) {
  std::optional<Block> changed = thread.recording.blocks.with(key, [&](auto& map) {
    Block* block = map.find(key);
    if (!block) return std::optional<Block>();
    if (block->category % 2 > category % 2) category = block->category;
    if (!module) module = block->module;
    if (block->category == category && block->module == module) return std::optional<Block>();
    block->category = category;
    block->module = module;
    return std::optional(*block);
  });
  if (changed) thread.writer.tag(*changed);
}

}  // namespace opscope
