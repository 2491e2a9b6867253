// How an adapter, which is a library of its own, hands an allocator's events to the engine.
#pragma once

#include <cstdint>

namespace opscope::devices {

// The name of the capsule that holds a `Reporter`. Change the number with anything in this file.
constexpr char kReporterCapsule[] = "opscope.reporter.2";

enum class Action : int32_t {
  kAllocate,
  kRequestFree,  // the program let go, but another stream may still be using the block
  kFree,
  kReserve,
  kMap,      // reserve part of an expandable segment
  kRelease,  // of a segment, or of any part of mapped ranges
  kOutOfMemory,
};

struct Event {
  Action action;
  int8_t device_type;  // a c10::DeviceType
  int8_t device_index;
  uint64_t address;  // with kOutOfMemory, the bytes that the driver had free
  uint64_t size;
  uint64_t stream;
  uint64_t pool;  // 0 unless it is private, as those of CUDA graphs are
};

struct Reporter {
  // Safe under an allocator's lock, on any thread, and between recordings.
  void (*report)(const Event*) noexcept;
};

}  // namespace opscope::devices
