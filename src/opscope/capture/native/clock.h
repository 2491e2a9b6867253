// CLOCK_MONOTONIC for one thread. Asking the system is a large part of an event's cost, so between
// answers it extrapolates from the processor's counter.
#pragma once

#include <time.h>

#include <cstdint>

namespace opscope {

class Clock {
 public:
  uint64_t now() {
#ifdef __x86_64__
    uint64_t elapsed = __builtin_ia32_rdtsc() - anchor_.ticks;
    if (elapsed < kTicksBetweenAnchors && scale_) return anchor_.ns + (elapsed * scale_ >> 32);
#endif
    return ask_system();
  }

 private:
  // Some 40 microseconds, which bounds the error where cores' counters disagree or change rate.
  static constexpr uint64_t kTicksBetweenAnchors = 1 << 17;
  static constexpr uint64_t kTicksToCalibrate = 1 << 24;

  struct Reading {
    uint64_t ticks = 0, ns = 0;
  };

  [[gnu::noinline]] uint64_t ask_system() {
    Reading reading;
#ifdef __x86_64__
    constexpr uint64_t kTicksIfUninterrupted = 1 << 10;
    uint64_t before = __builtin_ia32_rdtsc();
    reading.ns = system_ns();
    reading.ticks = __builtin_ia32_rdtsc();
    if (reading.ticks - before > kTicksIfUninterrupted) return reading.ns;
    anchor_ = reading;
    if (uint64_t span = reading.ticks - calibrated_.ticks; span > kTicksToCalibrate) {
      double ns_per_tick = double(reading.ns - calibrated_.ns) / span;
      scale_ = calibrated_.ns && ns_per_tick < 4 ? ns_per_tick * (1ull << 32) : 0;
      calibrated_ = reading;
    }
    return reading.ns;
#else
    return system_ns();
#endif
  }

  static uint64_t system_ns() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1'000'000'000ull + time.tv_nsec;
  }

  Reading anchor_, calibrated_;
  uint64_t scale_ = 0;  // nanoseconds a tick, times 2^32; 0 until it is known
};

}  // namespace opscope
