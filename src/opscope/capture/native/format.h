// The log's layout, as docs/log-format.md gives it. log/contract.py is its twin in Python.
#pragma once

#include <cstdint>

namespace opscope {

enum Kind : uint64_t {
  kThread = 1,
  kClock = 2,
  kSite = 3,
  kSerial = 4,
  kBegin = 5,
  kEnd = 6,
  kAlloc = 7,
  kFree = 8,
  kMark = 9,
  kTag = 10,
  kMore = 16,
  kDetail = 17,
  kAccess = 32,  // plus the role
};

enum Role : uint8_t { kRead, kWrite, kUpdate, kOutput, kView, kEmpty, kViewOrRead };

enum Origin : uint8_t {
  kAllocated,
  kEarlier,
  kExternal,
  kInherited,
  kObserved,
  kSegment,
  kMappedRange,
};

constexpr bool is_segment(uint8_t origin) { return origin >= kSegment; }

constexpr uint64_t kLow40 = (1ull << 40) - 1;
constexpr uint32_t kKeptVolumes = 14;
constexpr uint32_t kMaxSite = (1u << 24) - 1;
constexpr uint32_t kMaxOperator = (1u << 16) - 1;

constexpr uint64_t word(uint64_t kind, uint64_t payload) {
  return kind << 56 | (payload & ((1ull << 56) - 1));
}

constexpr uint64_t word(uint64_t kind, uint64_t high16, uint64_t low40) {
  return kind << 56 | (high16 & 0xffff) << 40 | (low40 & kLow40);
}

// A live block, and a row of a `live` file.
struct Block {
  uint64_t serial;
  uint64_t address;
  uint64_t size;
  uint64_t time;
  uint32_t site;
  uint32_t category;
  uint32_t module;
  uint8_t device;
  uint8_t origin : 7;
  uint8_t polled : 1;  // the recorder's own: readers ignore this bit
  uint16_t stream;
};
static_assert(sizeof(Block) == 48);

// The `state` file, which is mapped, so that it can be updated when the disk is full.
struct State {
  uint64_t dropped;
  uint64_t written_by_python[3];
};

}  // namespace opscope
