// The files of one process's log. Each thread appends words to a mapped chunk of its own, so what
// it has stored survives the process, and only taking a new chunk needs the lock.
#pragma once

#include <sys/mman.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstring>
#include <functional>
#include <map>
#include <set>

#include "file.h"
#include "format.h"
#include "maps.h"

namespace opscope {

// A thread's place in the log. The thread that starts a volume reads the atomic fields.
struct Cursor {
  uint64_t* chunk = nullptr;
  size_t bytes = 0;
  uint64_t offset = 0;
  uint32_t volume = 0, index = 0;  // of the chunk
  uint64_t next_bytes = 0;
  uint64_t bytes_in_volume = 0;  // that the thread has written to `volume`
  uint64_t thread = 0;
  // Its last operator. The end is 0 while that is in flight.
  std::atomic<uint64_t> op_begin{0}, op_end{0}, op_and_site{0};
};

class Log {
 public:
  using LiveBlocks = std::function<std::vector<Block>()>;

  // Events go to numbered volumes, of which the latest are kept, in `kEventShares` shares of the
  // size limit. While the disk has less than `spare_bytes` free, no more are kept than now.
  Log(std::string folder, uint64_t share_bytes, uint64_t spare_bytes, LiveBlocks live)
      : folder_(std::move(folder)),
        share_bytes_(share_bytes),
        spare_bytes_(spare_bytes),
        live_(live) {
    File state;
    state.open(path("state"), O_RDWR);
    void* mapped =
        mmap(nullptr, sizeof(State), PROT_READ | PROT_WRITE, MAP_SHARED, state.descriptor(), 0);
    if (mapped != MAP_FAILED) state_ = static_cast<State*>(mapped);
    if (mapped == MAP_FAILED || !definitions_.open(path("definitions"), O_WRONLY | O_APPEND)) {
      fail(errno);
    } else {
      open_volume(0);
    }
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
    if (volume() && !definitions_.write(line.data(), line.size())) fail(errno);
    definition_bytes_ += line.size();
  }

  // Definitions are never dropped, so those that can be done without stop at their share.
  bool definitions_full() const {
    return definition_bytes_ > std::max<uint64_t>(share_bytes_, 1 << 22);
  }

  // The volume in which a device's level was highest outlives those after it.
  void note_peak(uint8_t device, uint32_t volume) {
    peak_volumes_[device].store(volume, std::memory_order_relaxed);
  }

  // Gives `cursor` a fresh chunk. They start small, as most threads write little, and double.
  bool renew(Cursor& cursor) {
    release(cursor);
    {
      std::lock_guard guard(mutex_);
      if (volume() && used_ && used_ + chunk_bytes(cursor) > room_) next_volume(cursor);
      if (!volume()) return false;
      cursor.bytes = std::min(chunk_bytes(cursor), kHugePage - used_ % kHugePage);  // to align
      // With only a hole in the file, a full disk would be a SIGBUS at the first store.
      int file = events_.descriptor(), error;
      while ((error = posix_fallocate(file, used_, cursor.bytes)) == EINTR) {}
      if (error) return fail(error), false;
      void* at = mmap(nullptr, cursor.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, used_);
      if (at == MAP_FAILED) return fail(errno), false;
      if (cursor.bytes == kHugePage) madvise(at, cursor.bytes, MADV_HUGEPAGE);
      cursor.chunk = static_cast<uint64_t*>(at);
      cursor.offset = std::exchange(used_, used_ + cursor.bytes);
      cursor.volume = volume();
      cursor.index = chunks_++;
      cursor.next_bytes += cursor.bytes;
      cursor.chunk[0] = chunk_word(cursor.index, cursor.bytes);
      cursors_.insert(&cursor);
    }
    madvise(cursor.chunk, cursor.bytes, kPopulateWrite);  // one call in place of a fault a page
    return true;
  }

  // Seals the thread's chunk, and gives it up.
  void release(Cursor& cursor) {
    uint64_t* chunk = cursor.chunk;
    if (!chunk) return;
    if (!forked_) {
      std::lock_guard guard(mutex_);
      if (!closed_) cursor.bytes_in_volume += seal(cursor);
      cursors_.erase(&cursor);
    }
    cursor.chunk = nullptr;
    munmap(chunk, cursor.bytes);
  }

  // Other threads may still store into their chunks. What they add after the seal is ignored.
  void close(Cursor& own) {
    std::lock_guard guard(mutex_);
    closed_ = true;
    uint32_t last = volume_.exchange(0);
    for (Cursor* cursor : cursors_) {
      size_t bytes = seal(*cursor);
      if (cursor != &own || own.volume != last || own.offset + own.bytes != used_) continue;
      own.chunk[0] = chunk_word(own.index, bytes);
      used_ = own.offset + bytes;
      (void)!ftruncate(events_.descriptor(), used_);
    }
    if (last) end_volume();
    events_.close();
    definitions_.close();
  }

  // In a forked child the files are the parent's, and the lock may be held for ever.
  void close_files() {
    forked_ = true;
    events_.close();
    definitions_.close();
  }

 private:
  static constexpr size_t kHugePage = 1 << 21;  // where a file system has them, they cost far less
  static constexpr int kPopulateWrite = 23;     // MADV_POPULATE_WRITE; older kernels refuse it

  static uint64_t chunk_word(uint64_t index, size_t bytes) {
    return word(kChunk, index << 24 | bytes / sizeof(uint64_t));
  }

  std::string path(const char* name) const { return folder_ + "/" + name; }
  std::string path(const char* stem, uint32_t number) const {
    return path(stem) + "." + std::to_string(number);
  }

  size_t chunk_bytes(Cursor& cursor) const {
    // A new volume cuts every thread's chunk short, so each starts from what it wrote to the last.
    if (cursor.volume != volume()) {
      cursor.next_bytes = std::bit_ceil(std::exchange(cursor.bytes_in_volume, 0) / 4);
      cursor.volume = volume();
    }
    size_t bytes = std::max(page_, std::min({cursor.next_bytes, kHugePage, room_ / 4}));
    return bytes - bytes % page_;
  }

  // Stores the length and the checksum of what the chunk holds. Gives the bytes that it uses.
  size_t seal(Cursor& cursor) {
    if (!kept_.count(cursor.volume)) return 0;  // its pages have gone back to the disk
    Checksum checksum(uint64_t{cursor.volume} << 32 | cursor.index);
    uint64_t *words = cursor.chunk + kChunkHeader, length = 0;
    // A writer always leaves a zero at the end of its chunk.
    for (; uint64_t next = __atomic_load_n(words + length, __ATOMIC_ACQUIRE); ++length)
      checksum.add(next);
    __atomic_store_n(cursor.chunk + 1, word(kSeal, length << 36 | checksum.value()),
                     __ATOMIC_RELEASE);
    return (kChunkHeader + length) * sizeof(uint64_t);
  }

  // The list of live blocks counts against the volume's share, and must stay a small part of it.
  void open_volume(uint64_t list_bytes) {
    uint32_t number = volume();
    if (!number) return;
    if (!events_.open(path("events", number), O_RDWR | O_CREAT)) return fail(errno);
    used_ = chunks_ = 0;
    room_ = std::min(std::max(state_->volume_bytes, 4 * list_bytes),
                     share_bytes_ - std::min(list_bytes, share_bytes_ / 2));
    kept_[number] = list_bytes;
    state_->latest = number;
  }

  // A chunk of no size ends a volume, so that a reader can tell a whole one from a cut one.
  bool end_volume() {
    uint64_t end = chunk_word(chunks_, 0);
    return pwrite(events_.descriptor(), &end, sizeof end, used_) == sizeof end;
  }

  // The volume changes before the live blocks are listed. So a block is in that list or is
  // allocated in the new volume, and no block in the list has its free in an older one.
  void next_volume(Cursor& own) {
    uint32_t current = volume(), next = current + 1;
    if (!current || !volume_.compare_exchange_strong(current, next)) return;
    kept_[current] += used_;
    cursors_.insert(&own);
    std::vector<uint64_t> list = list_of_live(next);
    cursors_.erase(&own);
    size_t list_bytes = list.size() * sizeof(uint64_t);
    File draft;
    if (!end_volume() || !draft.open(path("live.new"), O_WRONLY | O_CREAT | O_TRUNC) ||
        !draft.write(list.data(), list_bytes) ||
        rename(path("live.new").c_str(), path("live", next).c_str()))
      return fail(errno);
    open_volume(list_bytes);
    if (volume()) drop_volumes(current);
  }

  // A checksum, the number of blocks, the blocks, and each thread's last operator.
  std::vector<uint64_t> list_of_live(uint32_t number) const {
    std::vector<Block> blocks = live_();
    std::vector<uint64_t> list(2 + blocks.size() * sizeof(Block) / sizeof(uint64_t));
    list[1] = blocks.size();
    std::copy_n(reinterpret_cast<const char*>(blocks.data()), blocks.size() * sizeof(Block),
                reinterpret_cast<char*>(list.data() + 2));
    for (const Cursor* cursor : cursors_) {
      if (uint64_t begin = cursor->op_begin)
        list.insert(list.end(), {cursor->thread, begin, cursor->op_end, cursor->op_and_site});
    }
    Checksum checksum(number);
    for (size_t at = 1; at < list.size(); ++at) checksum.add(list[at]);
    list[0] = checksum.value();
    return list;
  }

  // Makes room for the new volume. The one before it, `previous`, always stays.
  void drop_volumes(uint32_t previous) {
    std::vector<uint32_t> peaks;
    for (uint32_t number : peak_volumes_) {
      bool is_new = kept_.count(number) && !std::count(peaks.begin(), peaks.end(), number);
      if (is_new && peaks.size() < kPeakVolumes) peaks.push_back(number);
    }
    peaks.resize(kPeakVolumes);
    std::copy(peaks.begin(), peaks.end(), state_->peaks);

    uint64_t total = room_;
    for (auto [number, bytes] : kept_) total += bytes;
    uint64_t limit = disk_is_low() ? total - 1 : ~0ull;
    limit = std::min(limit, kEventShares * share_bytes_);
    for (auto at = kept_.begin(); at->first < previous;) {
      auto [number, bytes] = *at;
      if (std::count(peaks.begin(), peaks.end(), number)) {
        ++at;
        continue;
      }
      if (number >= state_->first && total <= limit) break;
      state_->first = std::max(state_->first, number + 1);
      drop_volume(number, bytes);
      total -= bytes;
      at = kept_.erase(at);
    }
  }

  bool disk_is_low() const {
    struct statvfs disk;
    return !statvfs(folder_.c_str(), &disk) &&
           uint64_t{disk.f_bavail} * disk.f_frsize < spare_bytes_;
  }

  void drop_volume(uint32_t number, uint64_t bytes) {
    File file;
    file.open(path("events", number), O_RDWR);
    int descriptor = file.descriptor();
    unlink(path("events", number).c_str());
    unlink(path("live", number).c_str());
    // An idle thread's chunk would keep the whole unlinked file on the disk.
    auto is_in_it = [&](const Cursor* cursor) { return cursor->volume == number; };
    if (std::any_of(cursors_.begin(), cursors_.end(), is_in_it))
      (void)!fallocate(descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, bytes);
  }

  const std::string folder_;
  const uint64_t share_bytes_;
  const uint64_t spare_bytes_;
  const LiveBlocks live_;
  const size_t page_ = sysconf(_SC_PAGESIZE);
  std::atomic<uint32_t> volume_{1};
  std::atomic<bool> closed_{false};
  bool forked_ = false;
  std::atomic<uint64_t> definition_bytes_{0};
  std::atomic<uint32_t> peak_volumes_[256] = {};  // by device
  State unmapped_state_{};
  State* state_ = &unmapped_state_;

  std::mutex mutex_;
  File events_, definitions_;
  std::set<Cursor*> cursors_;          // those that have a chunk
  std::map<uint32_t, uint64_t> kept_;  // the bytes of each volume on the disk
  uint64_t used_ = 0, room_ = 0;       // of the current volume
  uint32_t chunks_ = 0;
};

}  // namespace opscope
