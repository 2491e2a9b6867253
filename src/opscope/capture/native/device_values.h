// Keeps a `Reducer` for each stream that `--values` meets, and says when one is of no use.
// capture/values.py is the other side.
#pragma once

#include <thread>

#include "device_fingerprints.h"

namespace opscope::values {

inline Request g_first_use("values");
inline std::atomic<bool> g_capturing{
    false};  // a graph: any thread could spoil it by asking the device

inline bool has_streams(c10::Device device) {
  return device.is_cuda() || device.is_xpu() || device.is_privateuseone();
}

template <class Stream>
bool is_capturing(const Stream& stream) {
  // This also sees a capture that C++ began.
  if constexpr (requires { stream.is_capturing(); }) return g_capturing || stream.is_capturing();
  return g_capturing;
}

class Streams {
 public:
  using Reducer = fingerprints::Reducer;

  explicit Streams(Recording& recording) : recording(recording) {}
  Recording& recording;

  // Gives false if there will be no fingerprint. Otherwise `done` gets it later, on any thread.
  bool add(Thread& thread, const c10::TensorImpl* tensor, Reducer::Done done) {
    auto* own = const_cast<c10::TensorImpl*>(tensor);
    using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
    at::Tensor held(Pointer::reclaim_copy(own));
    if (tensor->is_python_dispatch()) return false;  // even its sizes may be asked of Python
    c10::Device device = device_of(tensor);
    c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
    Entry& entry = entry_of(stream);
    WithoutGil unlocked;  // the holder of the lock may want it, for an allocator's history
    std::lock_guard guard(entry.mutex);
    return attempt(thread, entry, [&] {
      if (is_capturing(stream)) return false;
      if (!entry.reducer) {
        if (thread.now() < entry.retry_at) return false;
        entry.reducer = std::make_unique<Reducer>(stream);
        entry.address = entry.reducer->address();
      }
      entry.reducer->add(held, std::move(done));
      entry.reducer->receive();
      return true;
    });
  }

  // So that a kill loses little, even in a program that has no steps.
  void send_if_due(Thread& thread) {
    uint64_t due = due_;
    if (thread.last_time >= due && due_.compare_exchange_strong(due, thread.last_time + kPeriodNs))
      flush(thread, 0);
  }

  // Waits for the results, but not for ever: a stream may be stuck in a collective.
  void flush(Thread& thread, uint64_t patience_ns) {
    uint64_t limit = thread.now() + patience_ns;
    for (Entry* entry : entries()) {
      WithoutGil unlocked;
      while (is_busy_after_sending(thread, *entry) && thread.now() < limit)
        std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }

  // Returns once no other thread is in the middle of asking a device for something.
  void wait_for_users() {
    WithoutGil unlocked;
    for (Entry* entry : entries()) std::lock_guard guard(entry->mutex);
  }

  // Gives the buffers back.
  void close(Thread& thread) {
    for (Entry* entry : entries()) {
      WithoutGil unlocked;
      std::lock_guard guard(entry->mutex);
      if (entry->reducer && !entry->reducer->is_idle())
        admit(thread, *entry, "it was still busy at the end");
      entry->reducer.reset();
      entry->retry_at = UINT64_MAX;
    }
  }

  std::vector<const void*> buffers() {
    std::vector<const void*> addresses;
    for (Entry* entry : entries()) addresses.push_back(entry->address);
    return addresses;
  }

  // Python is told before anything is asked of a device, as a graph's capture may have begun.
  void meet(c10::DeviceType type) {
    if (!met_[uint8_t(type)].load(std::memory_order_relaxed) && !met_[uint8_t(type)].exchange(true))
      g_first_use.make(Context::kOperator);
  }

  // Undefined for a backend whose generators have no seed and offset to read.
  at::Generator generator_of(c10::Device device) {
    if (lacks_generator_) return {};
    try {
      c10::impl::VirtualGuardImpl devices(device.type());
      if (!device.has_index()) device = devices.getDevice();
      if (is_capturing(devices.getStream(device))) return {};
      const at::Generator& generator = at::globalContext().defaultGenerator(device);
      generator.get_offset();
      return generator;
    } catch (const std::exception&) {
      lacks_generator_ = true;
      return {};
    }
  }

 private:
  static constexpr uint64_t kPeriodNs = 100'000'000, kRetryNs = 10'000'000'000;
  static constexpr size_t kLongestReason = 200;

  struct Entry {
    explicit Entry(c10::Stream stream) : stream(stream) {}
    const c10::Stream stream;
    std::atomic<const void*> address{nullptr};
    std::mutex mutex;  // one for each, as another stream's work may be what this one's waits for
    std::unique_ptr<Reducer> reducer;
    uint64_t retry_at = 0;
    bool admitted = false;
  };

  Entry& entry_of(c10::Stream stream) {
    std::lock_guard guard(mutex_);
    for (Entry& entry : entries_)
      if (entry.stream == stream) return entry;
    return entries_.emplace_back(stream);
  }

  std::vector<Entry*> entries() {
    std::lock_guard guard(mutex_);
    std::vector<Entry*> all;
    for (Entry& entry : entries_) all.push_back(&entry);
    return all;
  }

  static bool is_busy_after_sending(Thread& thread, Entry& entry) {
    std::unique_lock lock(entry.mutex, std::try_to_lock);
    if (!lock) return true;
    Reducer* reducer = entry.reducer.get();
    return reducer && !reducer->is_idle() && attempt(thread, entry, [&] {
             if (is_capturing(entry.stream)) return false;
             reducer->send();
             reducer->receive();
             return !reducer->is_idle();
           });
  }

  // Needs the entry's mutex. Gives what `work` does, or false if it cannot run.
  template <class Work>
  static bool attempt(Thread& thread, Entry& entry, Work work) {
    if (g_capturing || entry.retry_at == UINT64_MAX) return false;
    fingerprints::Unobserved unobserved;
    try {
      c10::StreamGuard current(entry.stream);
      return work();
    } catch (const std::exception& error) {
      auto* of_torch = dynamic_cast<const c10::Error*>(&error);
      std::string_view reason = of_torch ? of_torch->what_without_backtrace() : error.what();
      bool no_room = dynamic_cast<const c10::OutOfMemoryError*>(&error);
      reason = reason.substr(0, std::min(reason.find('\n'), kLongestReason));
      admit(thread, entry, no_room ? "it had no room for a buffer of 32 MiB" : reason);
      // A broken one keeps its buffer: its segment is not in the log, so it must not be reused.
      entry.retry_at = no_room && !entry.reducer ? thread.now() + kRetryNs : UINT64_MAX;
      return false;
    }
  }

  static void admit(Thread& thread, Entry& entry, std::string_view reason) {
    if (std::exchange(entry.admitted, true)) return;
    std::string device = json_text(entry.stream.device().str());
    devices::note(thread, "values_left_out",
                  "\"device\":" + device + ",\"reason\":" + json_text(std::string(reason)));
  }

  std::mutex mutex_;
  std::deque<Entry> entries_;
  std::atomic<uint64_t> due_{0};
  std::atomic<bool> met_[256] = {}, lacks_generator_{false};
};

}  // namespace opscope::values
