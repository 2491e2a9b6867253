// Guard bytes around CPU blocks, for the checker. A block keeps its zones until it is freed, which
// may be long after the checker has gone.
#pragma once

#include "python.h"

namespace opscope::redzones {

constexpr size_t kBefore = 128;  // a multiple of 64, to keep the allocator's alignment
constexpr size_t kLeastAfter = 256, kMostAfter = 1024;
constexpr size_t kMostSlack = 1 << 16;  // unchecked room, so that a long overrun spares the heap
constexpr size_t kMostDamage = 256;

struct Zones {
  size_t size;
  uint32_t site;
  uint8_t fill;

  size_t after() const { return std::clamp(size, kLeastAfter, kMostAfter); }
};

struct Damage {
  uint64_t address, size;
  uint32_t site;
  int64_t first, end;  // of the changed bytes, from the start of the block
};

// Never deleted: blocks are still freed while the process exits.
struct Registry {
  SpinLock lock;
  FlatMap<Zones> blocks;
  std::vector<Damage> damage;
  uint32_t made = 0;
};

inline std::atomic<Registry*> g_registry{nullptr};
inline std::atomic<bool> g_enabled{false};

[[gnu::noinline]] inline void* allocate_guarded(c10::Allocator& inner, size_t size) {
  Zones zones{size, t_thread ? t_thread->op.site : 0};
  size_t room = std::max(zones.after(), std::min(size, kMostSlack));
  auto* data = static_cast<char*>(inner.raw_allocate(kBefore + size + room)) + kBefore;
  Registry& registry = *g_registry;
  std::lock_guard guard(registry.lock);
  // The fill varies, or a kernel that copies one block's zone onto another's would go unseen. As
  // floats these are negative and finite, so that scaling, adding and clamping all change them.
  zones.fill = 0xc1 + registry.made++ % 7;
  memset(data - kBefore, zones.fill, kBefore);
  memset(data + size, zones.fill, zones.after());
  registry.blocks[reinterpret_cast<uint64_t>(data)] = zones;
  return data;
}

inline void* allocate(c10::Allocator& inner, size_t size) {
  bool guarded = g_enabled.load(std::memory_order_acquire) && size && size <= SIZE_MAX / 4;
  return guarded ? allocate_guarded(inner, size) : inner.raw_allocate(size);
}

// Needs the registry's lock. It mends what it finds, so that each overrun is reported once.
[[gnu::noinline]] inline void inspect_locked(Registry& registry, char* data, const Zones& zones) {
  auto inspect_zone = [&](int64_t start, size_t length) {
    auto* zone = reinterpret_cast<uint8_t*>(data + start);
    if (zone[0] == zones.fill && !memcmp(zone, zone + 1, length - 1)) return;
    int64_t first = 0, end = length;
    while (first < end && zone[first] == zones.fill) ++first;
    while (first < end && zone[end - 1] == zones.fill) --end;
    if (first < end && registry.damage.size() < kMostDamage)
      registry.damage.push_back(
          {reinterpret_cast<uint64_t>(data), zones.size, zones.site, start + first, start + end});
    memset(zone, zones.fill, length);
  };
  inspect_zone(-int64_t(kBefore), kBefore);
  inspect_zone(zones.size, zones.after());
}

// Takes any address. The lock keeps the block from being freed meanwhile.
inline void inspect(const void* data) {
  if (!g_enabled.load(std::memory_order_acquire) || !data) return;
  Registry& registry = *g_registry;
  std::lock_guard guard(registry.lock);
  if (Zones* zones = registry.blocks.find(reinterpret_cast<uint64_t>(data)))
    inspect_locked(registry, static_cast<char*>(const_cast<void*>(data)), *zones);
}

inline bool has_damage() {
  if (!g_enabled.load(std::memory_order_acquire)) return false;
  Registry& registry = *g_registry;
  std::lock_guard guard(registry.lock);
  return !registry.damage.empty();
}

// The pointer that the inner allocator gave for this block.
inline void* release(void* data) {
  Registry* registry = g_registry.load(std::memory_order_acquire);
  if (!registry) return data;
  std::lock_guard guard(registry->lock);
  std::optional<Zones> zones = registry->blocks.take(reinterpret_cast<uint64_t>(data));
  if (!zones) return data;
  if (g_enabled) inspect_locked(*registry, static_cast<char*>(data), *zones);
  return static_cast<char*>(data) - kBefore;
}

inline PyObject* enable(PyObject*, PyObject* on) {
  if (!g_registry) {
    g_registry = new Registry;
    // A forked child frees its parent's blocks, so it needs the registry whole and unlocked.
    auto unlock = [] { g_registry.load()->lock.unlock(); };
    pthread_atfork([] { g_registry.load()->lock.lock(); }, unlock, unlock);
  }
  g_enabled = on == Py_True;
  Py_RETURN_NONE;
}

// Inspects the blocks at the addresses given, and hands over all the damage found so far.
inline PyObject* take_damage(PyObject*, PyObject* const* addresses, Py_ssize_t count) {
  for (Py_ssize_t i = 0; i < count; ++i) inspect(PyLong_AsVoidPtr(addresses[i]));
  if (PyErr_Occurred()) return nullptr;
  std::vector<Damage> found;
  if (Registry* registry = g_registry) {
    std::lock_guard guard(registry->lock);
    found.swap(registry->damage);
  }
  PyObject* rows = PyTuple_New(found.size());
  for (size_t i = 0; rows && i < found.size(); ++i) {
    auto [address, size, site, first, end] = found[i];
    PyTuple_SET_ITEM(rows, i, Py_BuildValue("KKILL", address, size, site, first, end));
  }
  return rows;
}

inline PyMethodDef g_methods[] = {
    {"red_zones", enable, METH_O},
    {"take_damage", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(take_damage)),
     METH_FASTCALL},
    {},
};

}  // namespace opscope::redzones
