// One thread's end of the log: it turns events into words.
#pragma once

#include <sys/syscall.h>

#include "log.h"

namespace opscope {

struct Access {
  uint64_t serial = 0;  // 0: the tensor has no plain storage
  uint64_t offset = 0;
  uint32_t layout = 0;
  uint8_t role = kRead;
};

class Writer {
 public:
  explicit Writer(Log& log) : log_(log) { cursor_.thread = syscall(SYS_gettid); }
  Writer(const Writer&) = delete;
  ~Writer() { log_.release(cursor_); }

  void begin(uint64_t time, uint32_t name, uint32_t site) {
    if (!reserve()) return;
    __builtin_prefetch(at_ + kWordsAhead, 1);
    set_clock(time);
    site_ = site;
    uint64_t op_and_site = uint64_t{name} << 24 | site;
    put(word(kBegin, time, op_and_site));
    cursor_.op_and_site.store(op_and_site, std::memory_order_relaxed);
    cursor_.op_begin.store(time, std::memory_order_relaxed);
    cursor_.op_end.store(0, std::memory_order_relaxed);
  }

  void end(uint64_t time, bool built_graph) {
    cursor_.op_end.store(time, std::memory_order_relaxed);
    if (!reserve()) return;
    set_clock(time);
    put(word(kEnd, time, built_graph));
  }

  void access(const Access& access) {
    if (!reserve()) return;
    bool wide = access.offset || access.layout >> 16;
    if (wide) at_[1] = word(kDetail, access.layout >> 16, access.offset);
    put(word(kAccess + access.role, access.layout, access.serial), 1 + wide);
  }

  void alloc(const Block& block) {
    if (!reserve()) return;
    __builtin_prefetch(at_ + kWordsAhead, 1);
    set_clock(block.time);
    set_site(block.site);
    if (block.serial != next_serial_) put(word(kSerial, block.serial));
    next_serial_ = block.serial + 1;
    at_[1] = word(kMore, block.address);
    uint64_t detail = uint64_t{block.origin} << 8 | block.device;
    if (detail) at_[2] = word(kDetail, block.stream, detail);
    put(word(kAlloc, block.time, block.size), detail ? 3 : 2);
  }

  void free(uint64_t time, uint64_t serial, uint32_t site) {
    if (!reserve()) return;
    set_clock(time);
    set_site(site);
    put(word(kFree, time, serial));
  }

  // An event of one of the kinds in `RECORDS` of log/contract.py, with its fields in order.
  template <class... More>
  void record(Kind kind, uint64_t time, uint32_t site, uint64_t first, More... more) {
    static_assert(3 + sizeof...(more) <= kLongestEvent);
    if (!reserve()) return;
    set_clock(time);
    set_site(site);
    size_t words = 1;
    ((at_[words++] = word(kMore, more)), ...);
    put(word(kind, time, first), words);
  }

  void mark(uint64_t time, uint32_t label) { record(kMark, time, 0, label); }

  void tag(const Block& block) {
    if (!reserve()) return;
    at_[1] = word(kMore, uint64_t{block.category} << 28 | block.module);
    put(word(kTag, block.serial), 2);
  }

  void note_peak(uint8_t device) { log_.note_peak(device, cursor_.volume); }

  void close_log() {
    log_.close(cursor_);
    log_.release(cursor_);
    at_ = last_ = nullptr;
  }

 private:
  static constexpr size_t kLongestEvent = 10;  // words, with the state that it may need to set
  static constexpr size_t kWordsAhead = 16;    // events are too far apart for the processor to tell

  bool reserve() { return (at_ < last_ && cursor_.volume == log_.volume()) || renew(); }

  [[gnu::noinline]] bool renew() {
    at_ = last_ = nullptr;
    if (!log_.volume() || !log_.renew(cursor_)) return log_.count_dropped(), false;
    at_ = cursor_.chunk + kChunkHeader;
    last_ = cursor_.chunk + cursor_.bytes / sizeof(uint64_t) - kLongestEvent;
    clock_ = next_serial_ = 0;  // each chunk can be read without those before it
    site_ = ~0u;
    put(word(kThread, cursor_.thread));
    return true;
  }

  // A record's first word is stored last: until then, a reader sees no record there.
  void put(uint64_t first, size_t words = 1) {
    __atomic_store_n(at_, first, __ATOMIC_RELEASE);
    at_ += words;
  }

  void set_clock(uint64_t time) {
    if (time >> 16 != clock_) put(word(kClock, clock_ = time >> 16));
  }

  void set_site(uint32_t site) {
    if (site != site_) put(word(kSite, site_ = site));
  }

  Log& log_;
  uint64_t *at_ = nullptr, *last_ = nullptr;
  uint64_t clock_ = 0, next_serial_ = 0;
  uint32_t site_ = 0;
  Cursor cursor_;
};

}  // namespace opscope
