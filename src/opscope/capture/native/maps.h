// Hash maps for the hot path. Keys are never 0.
#pragma once

#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

namespace opscope {

constexpr uint64_t kHashSeed = 0x243f6a8885a308d3;

// The caches trust a 64-bit hash in place of comparing whole stacks or shapes.
inline uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15;
  return hash ^ (hash >> 32);
}

inline uint64_t hash_text(std::string_view text) { return std::hash<std::string_view>{}(text) | 1; }

// Open addressing with linear probing. Not thread-safe.
template <class Value>
class FlatMap {
 public:
  Value* find(uint64_t key) {
    Slot& slot = slots_[position(key)];
    return slot.key ? &slot.value : nullptr;
  }

  Value& operator[](uint64_t key) {
    Slot& slot = slots_[position(key)];
    return slot.key ? slot.value : claim(slot, key) = Value{};
  }

  // Whether the key had a value, which is then left in `old`.
  bool replace(uint64_t key, const Value& value, Value& old) {
    Slot& slot = slots_[position(key)];
    if (!slot.key) return claim(slot, key) = value, false;
    old = std::exchange(slot.value, value);
    return true;
  }

  std::optional<Value> take(uint64_t key) {
    Value value;
    return take(key, value) ? std::optional(value) : std::nullopt;
  }

  bool take(uint64_t key, Value& value) {
    size_t hole = position(key);
    if (!slots_[hole].key) return false;
    value = slots_[hole].value;
    // Shift later entries back, so that no tombstones pile up in a long run.
    for (size_t at = (hole + 1) & mask_; slots_[at].key; at = (at + 1) & mask_) {
      if (((at - home(slots_[at].key)) & mask_) >= ((at - hole) & mask_)) {
        slots_[hole] = slots_[at];
        hole = at;
      }
    }
    slots_[hole].key = 0;
    --count_;
    return true;
  }

  template <class Visit>
  void for_each(Visit visit) {
    for (Slot& slot : slots_)
      if (slot.key) visit(slot.value);
  }

  size_t size() const { return count_; }
  void clear() { *this = FlatMap(); }

 private:
  // No slot lies across two cache lines, unless it is larger than one.
  struct alignas(std::min<size_t>(64, std::bit_ceil(sizeof(uint64_t) + sizeof(Value)))) Slot {
    uint64_t key = 0;
    Value value{};
  };

  size_t home(uint64_t key) const { return (key * 0x9e3779b97f4a7c15 >> 28) & mask_; }

  size_t position(uint64_t key) const {
    size_t at = home(key);
    while (slots_[at].key && slots_[at].key != key) at = (at + 1) & mask_;
    return at;
  }

  Value& claim(Slot& empty, uint64_t key) {
    Slot& slot = 2 * ++count_ > mask_ ? (grow(), slots_[position(key)]) : empty;
    slot.key = key;
    return slot.value;
  }

  [[gnu::noinline]] void grow() {
    std::vector<Slot> old(2 * slots_.size());
    old.swap(slots_);
    mask_ = slots_.size() - 1;
    for (Slot& slot : old)
      if (slot.key) slots_[position(slot.key)] = slot;
  }

  std::vector<Slot> slots_ = std::vector<Slot>(4);
  size_t mask_ = 3;
  size_t count_ = 0;
};

class SpinLock {
 public:
  void lock() {
    while (held_.exchange(true, std::memory_order_acquire)) sched_yield();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_{false};
};

// Thread-safe, in shards, so that threads seldom meet on a lock.
template <class Value>
class SharedMap {
 public:
  // Runs `use(map)` with the key's shard locked.
  template <class Use>
  auto with(uint64_t key, Use use) {
    Shard& shard = shards_[key * 0x9e3779b97f4a7c15 >> 60];
    std::lock_guard guard(shard.lock);
    return use(shard.map);
  }

  std::optional<Value> find(uint64_t key) {
    return with(key, [&](auto& map) {
      Value* value = map.find(key);
      return value ? std::optional(*value) : std::nullopt;
    });
  }

  std::optional<Value> take(uint64_t key) {
    return with(key, [&](auto& map) { return map.take(key); });
  }

  void put(uint64_t key, const Value& value) {
    with(key, [&](auto& map) { map[key] = value; });
  }

  std::vector<Value> values() {
    std::vector<Value> all;
    for (Shard& shard : shards_) {
      std::lock_guard guard(shard.lock);
      shard.map.for_each([&](const Value& value) { all.push_back(value); });
    }
    return all;
  }

  size_t size() {
    size_t total = 0;
    for (Shard& shard : shards_) {
      std::lock_guard guard(shard.lock);
      total += shard.map.size();
    }
    return total;
  }

  void clear() {
    for (Shard& shard : shards_) {
      std::lock_guard guard(shard.lock);
      shard.map.clear();
    }
  }

 private:
  struct alignas(64) Shard {
    SpinLock lock;
    FlatMap<Value> map;
  };
  std::array<Shard, 16> shards_;
};

}  // namespace opscope
