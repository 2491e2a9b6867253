// The files of one process's log. Each thread appends words to a mapped chunk of its own, so what
// it has stored survives the process, and only taking a new chunk needs the lock.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <functional>
#include <string>
#include <utility>

#include "format.h"
#include "maps.h"

namespace opscope {

struct Chunk {
  uint64_t* begin = nullptr;
  size_t bytes = 0;
  uint64_t offset = 0;
  uint32_t volume = 0;
  uint64_t bytes_so_far = 0;  // of this one and its thread's earlier ones

  void unmap() {
    if (begin) munmap(begin, bytes);
    begin = nullptr;
  }
};

class Log {
 public:
  using LiveBlocks = std::function<std::vector<Block>()>;

  // Events go to numbered volumes of `volume_bytes`, of which the last few are kept. While the disk
  // has less than `spare_bytes` free, no more are kept than now.
  Log(std::string folder, uint64_t volume_bytes, uint64_t spare_bytes, LiveBlocks live)
      : folder_(std::move(folder)),
        volume_bytes_(volume_bytes),
        spare_bytes_(spare_bytes),
        live_(live) {
    int state = open_file("state", O_RDWR);
    void* mapped = mmap(nullptr, sizeof(State), PROT_READ | PROT_WRITE, MAP_SHARED, state, 0);
    if (mapped != MAP_FAILED) state_ = static_cast<State*>(mapped);
    ::close(state);
    definitions_ = open_file("definitions", O_WRONLY | O_APPEND);
    events_ = open_file(numbered("events", 1), O_RDWR | O_CREAT);
    if (mapped == MAP_FAILED || definitions_ < 0 || events_ < 0) fail(errno);
  }

  // A thread's chunk is current while this equals its volume. It is 0 once the log has ended.
  uint32_t volume() const { return volume_.load(std::memory_order_acquire); }

  // An event that was under way on another thread when the log was closed is no loss.
  void count_dropped() {
    if (!closed_) __atomic_fetch_add(&state_->dropped, 1, __ATOMIC_RELAXED);
  }

  void fail(int error) {
    if (!volume_.exchange(0)) return;
    count_dropped();
    fprintf(stderr, "opscope: recording stopped, and the program goes on: cannot write to %s: %s\n",
            folder_.c_str(), strerror(error));
  }

  void define(const std::string& line) {
    std::lock_guard guard(mutex_);
    if (volume()) write_all(definitions_, line.data(), line.size());
    definition_bytes_ += line.size();
  }

  // Definitions are never dropped, so those that can be done without stop at their share.
  bool definitions_full() const {
    return definition_bytes_ > std::max<uint64_t>(volume_bytes_, 1 << 22);
  }

  // Replaces `chunk` with a fresh one. They start small, as most threads write little, and double.
  bool renew(Chunk& chunk) {
    chunk.unmap();
    chunk.bytes = std::max(page_, std::min({chunk.bytes_so_far, kHugePage, volume_bytes_ / 4}));
    chunk.bytes -= chunk.bytes % page_;
    {
      std::lock_guard guard(mutex_);
      if (volume() && used_ && used_ + chunk.bytes > room_) next_volume();
      if (!(chunk.volume = volume())) return false;
      chunk.bytes = std::min(chunk.bytes, kHugePage - used_ % kHugePage);  // to align the next
      chunk.bytes_so_far += chunk.bytes;
      // With only a hole in the file, a full disk would be a SIGBUS at the first store.
      int error;
      while ((error = posix_fallocate(events_, used_, chunk.bytes)) == EINTR) {}
      if (error) return fail(error), false;
      void* at = mmap(nullptr, chunk.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, events_, used_);
      if (at == MAP_FAILED) return fail(errno), false;
      chunk.begin = static_cast<uint64_t*>(at);
      chunk.offset = used_;
      used_ += chunk.bytes;
    }
    if (chunk.bytes == kHugePage) madvise(chunk.begin, chunk.bytes, MADV_HUGEPAGE);
    madvise(chunk.begin, chunk.bytes, kPopulateWrite);  // one call in place of a fault a page
    return true;
  }

  // Other threads may still store into their chunks, so only the caller's is given back.
  void close(Chunk& own, size_t own_used_bytes) {
    std::lock_guard guard(mutex_);
    bool last = own.begin && own.volume == volume() && own.offset + own.bytes == used_;
    closed_ = true;
    volume_ = 0;
    own.unmap();
    if (last) (void)!ftruncate(events_, own.offset + own_used_bytes);
    close_files();
  }

  // In a forked child the files are the parent's, and the lock may be held for ever.
  void close_files() {
    ::close(std::exchange(events_, -1));
    ::close(std::exchange(definitions_, -1));
  }

 private:
  static constexpr size_t kHugePage = 1 << 21;  // where a file system has them, they cost far less
  static constexpr int kPopulateWrite = 23;     // MADV_POPULATE_WRITE; older kernels refuse it

  static std::string numbered(const char* stem, uint32_t number) {
    return stem + ("." + std::to_string(number));
  }

  std::string path(const std::string& name) const { return folder_ + "/" + name; }

  int open_file(const std::string& name, int flags) const {
    return open(path(name).c_str(), flags | O_CLOEXEC, 0666);
  }

  void write_all(int file, const void* data, size_t size) {
    for (auto* at = static_cast<const char*>(data); size;) {
      ssize_t written = write(file, at, size);
      if (written < 0 && errno == EINTR) continue;
      if (written <= 0) return fail(errno);
      at += written;
      size -= written;
    }
  }

  // The volume changes before the live blocks are listed. So a block is in that list or is
  // allocated in the new volume, and no block in the list has its free in an older one.
  void next_volume() {
    uint32_t current = volume(), next = current + 1;
    if (!current || !volume_.compare_exchange_strong(current, next)) return;
    std::vector<Block> live = live_();
    int list = open_file("live.new", O_WRONLY | O_CREAT | O_TRUNC);
    if (list < 0) return fail(errno);
    write_all(list, live.data(), live.size() * sizeof(Block));
    ::close(list);
    if (!volume()) return;
    if (rename(path("live.new").c_str(), path(numbered("live", next)).c_str())) return fail(errno);
    ::close(events_);
    events_ = open_file(numbered("events", next), O_RDWR | O_CREAT);
    if (events_ < 0) return fail(errno);
    used_ = 0;
    // The list counts against the volume's size.
    room_ = volume_bytes_ - std::min(live.size() * sizeof(Block), volume_bytes_ / 2);
    if (next - oldest_ >= (disk_is_low() ? 2 : kKeptVolumes)) drop_volume(oldest_++);
  }

  bool disk_is_low() const {
    struct statvfs disk;
    return !fstatvfs(events_, &disk) && uint64_t{disk.f_bavail} * disk.f_frsize < spare_bytes_;
  }

  void drop_volume(uint32_t number) {
    std::string events = numbered("events", number);
    int file = open_file(events, O_RDWR);
    unlink(path(events).c_str());
    unlink(path(numbered("live", number)).c_str());
    if (file < 0) return;
    // An idle thread's chunk would keep the whole unlinked file on the disk.
    (void)!fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 2 * volume_bytes_);
    ::close(file);
  }

  const std::string folder_;
  const size_t volume_bytes_;
  const uint64_t spare_bytes_;
  const LiveBlocks live_;
  const size_t page_ = sysconf(_SC_PAGESIZE);
  std::atomic<uint32_t> volume_{1};
  std::atomic<bool> closed_{false};
  std::atomic<uint64_t> definition_bytes_{0};
  State unmapped_state_{};
  State* state_ = &unmapped_state_;
  std::mutex mutex_;
  uint32_t oldest_ = 1;
  int events_ = -1, definitions_ = -1;
  uint64_t used_ = 0, room_ = volume_bytes_;
};

}  // namespace opscope
