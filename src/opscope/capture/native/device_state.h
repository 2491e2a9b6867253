// What a recording knows of devices other than the CPU.
#pragma once

#include <map>
#include <unordered_set>

#include "format.h"
#include "maps.h"

namespace opscope {

// The first time that an operator met a storage, on a device that is followed by its history.
struct Sighting {
  Block block;
  uint64_t allocated_after;  // 0 unless it was an operator's output
};

struct Segment : Block {
  uint64_t pool;
};

struct DeviceState {
  static constexpr size_t kLeastSightings = 512;

  void clear() {
    placed.clear();
    stacks_searched.clear();
    std::lock_guard reserving(reserved_mutex), sighting(sightings_mutex);
    reserved.clear();
    sightings = {};
  }

  // For an allocator that reports as it goes.
  std::mutex reserved_mutex;
  std::map<std::pair<uint8_t, uint64_t>, Segment> reserved;  // by device and address
  std::mutex seeding_mutex;
  std::atomic<bool> seeding{false};
  std::unordered_set<uint64_t> changed_while_seeding;
  SharedMap<uint16_t> streams;
  std::atomic<uint16_t> stream_count{0};
  SharedMap<uint32_t> free_sites;      // of blocks whose free was asked for, and has not happened
  SharedMap<bool> workspaces;          // the live ones, by their blocks' keys
  SharedMap<uint8_t> stacks_searched;  // for a workspace: how often, by thread, stream and site

  // For one whose history is read afterwards.
  std::atomic<bool> by_history[256] = {};  // by c10::DeviceType
  std::mutex sightings_mutex;
  std::vector<Sighting> sightings;
  size_t sightings_due = kLeastSightings;  // so many call for a reading
  SharedMap<Block> placed;                 // live as of the last reading
};

}  // namespace opscope
