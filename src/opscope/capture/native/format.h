// The log's layout, as docs/log-format.md gives it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace opscope {

// The compiler is given these by `compiler_flags` in log/contract.py.
enum Kind : uint64_t { OPSCOPE_KINDS };
enum Role : uint8_t { OPSCOPE_ROLES, kViewOrRead };
enum Origin : uint8_t { OPSCOPE_ORIGINS };

constexpr bool is_segment(uint8_t origin) { return origin >= kSegment; }

constexpr uint64_t kLow40 = (1ull << 40) - 1;
constexpr uint32_t kEventShares = 14;
constexpr uint32_t kPeakVolumes = 8;
constexpr uint32_t kMaxSite = (1u << 24) - 1;
constexpr uint32_t kMaxOperator = (1u << 16) - 1;
constexpr size_t kChunkHeader = 2;  // words

constexpr uint64_t word(uint64_t kind, uint64_t payload) {
  return kind << 56 | (payload & ((1ull << 56) - 1));
}

constexpr uint64_t word(uint64_t kind, uint64_t high16, uint64_t low40) {
  return kind << 56 | (high16 & 0xffff) << 40 | (low40 & kLow40);
}

// The twin of `checksum` in log/contract.py.
class Checksum {
 public:
  explicit Checksum(uint64_t seed) : total_(seed), total_of_totals_(seed) {}

  void add(uint64_t word) {
    total_ += word ^ word >> 32;
    total_of_totals_ += total_;
  }

  uint64_t value() const {
    constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
    return (total_of_totals_ * kOdd ^ total_) * kOdd >> 28;
  }

 private:
  uint64_t total_, total_of_totals_;
};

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
  uint64_t closed_ns;
  uint64_t volume_bytes;
  uint32_t first, latest;  // the volumes between these are all kept
  uint32_t peaks[kPeakVolumes];
};

}  // namespace opscope
