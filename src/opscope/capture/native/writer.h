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
  explicit Writer(Log& log) : log_(log) {}
  Writer(const Writer&) = delete;
  ~Writer() { chunk_.unmap(); }

  void begin(uint64_t time, uint32_t name, uint32_t site) {
    if (!reserve()) return;
    set_clock(time);
    site_ = site;
    put(word(kBegin, time, uint64_t{name} << 24 | site));
  }

  void end(uint64_t time, bool built_graph) {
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

  void mark(uint64_t time, uint32_t label) {
    if (!reserve()) return;
    set_clock(time);
    put(word(kMark, time, label));
  }

  void tag(const Block& block) {
    if (!reserve()) return;
    at_[1] = word(kMore, uint64_t{block.category} << 28 | block.module);
    put(word(kTag, block.serial), 2);
  }

  void close_log() {
    log_.close(chunk_, chunk_.begin ? (at_ - chunk_.begin) * sizeof(uint64_t) : 0);
    at_ = last_ = nullptr;
  }

 private:
  static constexpr size_t kLongestEvent = 6;  // words, with the state that it may need to set

  bool reserve() { return (at_ < last_ && chunk_.volume == log_.volume()) || renew(); }

  [[gnu::noinline]] bool renew() {
    at_ = last_ = nullptr;
    if (!log_.volume() || !log_.renew(chunk_)) return log_.count_dropped(), false;
    at_ = chunk_.begin;
    last_ = at_ + chunk_.bytes / sizeof(uint64_t) - kLongestEvent;
    clock_ = next_serial_ = 0;  // each chunk can be read without those before it
    site_ = ~0u;
    put(word(kThread, syscall(SYS_gettid)));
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
  Chunk chunk_;
};

}  // namespace opscope
