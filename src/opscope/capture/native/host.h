// Counts the host memory of NumPy and of Python's objects, and asks Python for a sample when one is
// due. No thread or signal is involved: allocations drive it.
#pragma once

#include <dlfcn.h>
#include <malloc.h>

#include "sites.h"

namespace opscope::host {

using Counter = std::atomic<int64_t>;
constexpr auto kRelaxed = std::memory_order_relaxed;

inline Request g_sample("host"), g_timed_sample("host_timer");
inline std::atomic<Request*> g_waiting{nullptr};

// The caller may be inside an allocator or a kernel, so the sample waits for Python to run again.
[[gnu::noinline]] inline void ask(Request& request) {
  if (!g_recording) return;
  g_waiting = &request;
  request.make(Context::kLocked);
}

// The main thread may be waiting for this one, and so not run Python until it is too late.
inline void after_operator() {
  if (!g_waiting.load(kRelaxed) || PyThread_get_thread_ident() == g_main_thread) return;
  Request* request = PyGILState_GetThisThreadState() ? g_waiting.exchange(nullptr) : nullptr;
  if (request) request->make(Context::kOperator);
}

// Asks for a sample whenever a level is a little higher than it has ever been.
class HighWater {
 public:
  void start(int64_t level) {
    base_ = level;
    reset(level);
  }

  void see(int64_t level) {
    if (level < due_.load(kRelaxed)) return;
    reset(level);
    ask(g_sample);
  }

 private:
  void reset(int64_t level) { due_ = level + std::max(kLeast, (level - base_) / 32); }

  static constexpr int64_t kLeast = 1 << 20;
  Counter base_, due_{INT64_MAX};
};

inline HighWater g_tensor_mark, g_numpy_mark, g_python_mark;
inline Counter g_allocations, g_due_allocations{INT64_MAX}, g_due_time{INT64_MAX};
inline Counter g_borrowed;  // bytes of CPU tensors that torch did not allocate

// Threads may lose a count. That only moves a sample, so no lock is paid for.
inline void on_level(const Block& block, int64_t change, int64_t level) {
  if (block.polled && !block.device) g_borrowed += change;
  if (change <= 0) return;
  int64_t allocations = g_allocations.load(kRelaxed) + 1;
  g_allocations.store(allocations, kRelaxed);
  if (allocations >= g_due_allocations.load(kRelaxed)) {
    ask(g_sample);
  } else if (int64_t(block.time) >= g_due_time.load(kRelaxed)) {
    ask(g_timed_sample);
  }
  if (!block.device) g_tensor_mark.see(level);
}

// NumPy's default handler is edited in place. Setting another would reach only one thread, and
// would show in the arrays that it made.
namespace numpy {

// PyDataMemAllocator and PyDataMem_Handler, from NumPy 1.22 on.
struct Allocator {
  void* context;
  void* (*allocate)(void*, size_t);
  void* (*allocate_zeroed)(void*, size_t, size_t);
  void* (*reallocate)(void*, void*, size_t);
  void (*release)(void*, void*, size_t);
};
struct Handler {
  char name[127];
  uint8_t version;
  Allocator allocator;
};
constexpr int kFeatureVersionSlot = 211, kDefaultHandlerSlot = 306;
constexpr unsigned kFirstWithHandlers = 0xf;

struct Array {
  uint64_t size;
  uint32_t site;
};

constexpr size_t kSmallest = 1024;  // a smaller array is mostly its Python object
constexpr size_t kAlwaysSited = 1 << 20;
inline Handler* g_handler = nullptr;
inline Allocator g_inner;
inline SharedMap<Array>* g_arrays = nullptr;
inline Counter g_bytes;
inline std::atomic<size_t> g_sited_from{kAlwaysSited};
inline thread_local bool t_inside = false;  // some versions get their memory from Python

template <class Call>
void* inner(Call call) {
  t_inside = true;
  void* data = call();
  t_inside = false;
  return data;
}

inline void* add(void* data, size_t size) {
  if (!data || size < kSmallest || !g_recording) return data;
  Thread* thread = size >= g_sited_from.load(kRelaxed) && !t_muted ? current_thread() : nullptr;
  uint32_t site = thread ? find_site(*thread, Context::kLockedFree) : 0;
  g_arrays->put(reinterpret_cast<uint64_t>(data), {size, site});
  g_numpy_mark.see(g_bytes += size);
  return data;
}

inline void remove(void* data) {
  if (!data || !g_recording) return;
  if (auto array = g_arrays->take(reinterpret_cast<uint64_t>(data))) g_bytes -= array->size;
}

inline void* allocate(void* context, size_t size) {
  return add(inner([&] { return g_inner.allocate(context, size); }), size);
}

inline void* allocate_zeroed(void* context, size_t count, size_t size) {
  return add(inner([&] { return g_inner.allocate_zeroed(context, count, size); }), count * size);
}

inline void* reallocate(void* context, void* data, size_t size) {
  remove(data);
  return add(inner([&] { return g_inner.reallocate(context, data, size); }), size);
}

inline void release(void* context, void* data, size_t size) {
  if (size >= kSmallest) remove(data);
  inner([&] { return g_inner.release(context, data, size), nullptr; });
}

// Takes the capsule of NumPy's C API.
inline PyObject* count_arrays(PyObject*, PyObject* capsule) {
  auto** api = static_cast<void**>(PyCapsule_GetPointer(capsule, nullptr));
  if (!api) return nullptr;
  if (reinterpret_cast<unsigned (*)()>(api[kFeatureVersionSlot])() < kFirstWithHandlers)
    Py_RETURN_NONE;
  PyObject* held = *static_cast<PyObject**>(api[kDefaultHandlerSlot]);
  auto* handler = static_cast<Handler*>(PyCapsule_GetPointer(held, "mem_handler"));
  if (!handler) return nullptr;
  if (!g_handler) {
    g_handler = handler;
    g_inner = handler->allocator;
    handler->allocator = {g_inner.context, allocate, allocate_zeroed, reallocate, release};
  }
  Py_RETURN_NONE;
}

inline void uninstall() {
  if (Handler* handler = std::exchange(g_handler, nullptr)) handler->allocator = g_inner;
}

}  // namespace numpy

// Small objects live in arenas, and those above 512 bytes come from the raw allocator. So counting
// these two costs a small object nothing.
namespace python {

inline PyMemAllocatorEx g_raw;
inline PyObjectArenaAllocator g_arenas;
inline bool g_raw_hooked = false, g_arenas_hooked = false;
inline Counter g_raw_bytes, g_arena_bytes;

inline void count(Counter& counter, int64_t change) {
  if (numpy::t_inside) return;
  counter.fetch_add(change, kRelaxed);
  if (change > 0) g_python_mark.see(g_raw_bytes.load(kRelaxed) + g_arena_bytes.load(kRelaxed));
}

inline void* counted(void* data) {
  count(g_raw_bytes, malloc_usable_size(data));
  return data;
}

inline void* allocate(void* context, size_t size) { return counted(g_raw.malloc(context, size)); }

inline void* allocate_zeroed(void* context, size_t count, size_t size) {
  return counted(g_raw.calloc(context, count, size));
}

inline void* reallocate(void* context, void* data, size_t size) {
  int64_t before = malloc_usable_size(data);
  void* moved = g_raw.realloc(context, data, size);
  if (moved) count(g_raw_bytes, malloc_usable_size(moved) - before);
  return moved;
}

inline void release(void* context, void* data) {
  count(g_raw_bytes, -int64_t(malloc_usable_size(data)));
  g_raw.free(context, data);
}

inline void* allocate_arena(void* context, size_t size) {
  void* arena = g_arenas.alloc(context, size);
  if (arena) count(g_arena_bytes, size);
  return arena;
}

inline void release_arena(void* context, void* arena, size_t size) {
  count(g_arena_bytes, -int64_t(size));
  g_arenas.free(context, arena, size);
}

// Python tells of its small objects only as text, for which it visits every pool of them.
inline std::string statistics() {
  static auto print =
      reinterpret_cast<int (*)(FILE*)>(dlsym(RTLD_DEFAULT, "_PyObject_DebugMallocStats"));
  std::string text(16384, '\0');
  if (FILE* stream = print ? fmemopen(text.data(), text.size() - 1, "w") : nullptr) {
    print(stream);
    fclose(stream);
  }
  return text;
}

// The number on a line such as "LABEL   =   1,234,567".
inline int64_t statistic(const char* label) {
  std::string text = statistics();
  int64_t number = 0;
  for (size_t at = text.find('=', text.find(label)); at < text.size() && text[at] != '\n'; ++at)
    if (isdigit(text[at])) number = 10 * number + (text[at] - '0');
  return number;
}

inline PyObject* small_object_bytes(PyObject*, PyObject*) {
  return PyLong_FromLongLong(statistic("# bytes in allocated blocks"));
}

inline void install(bool forked) {
  g_raw_bytes = 0;
  g_arena_bytes = forked ? 0 : statistic(" bytes/arena");
  PyMemAllocatorEx raw;
  PyMem_GetAllocator(PYMEM_DOMAIN_RAW, &raw);
  // One with a context, as under `-X dev` or tracemalloc, may not give malloc's own pointers.
  if (!g_raw_hooked && !raw.ctx) {
    g_raw = raw;
    PyMemAllocatorEx hook{nullptr, allocate, allocate_zeroed, reallocate, release};
    PyMem_SetAllocator(PYMEM_DOMAIN_RAW, &hook);
    g_raw_hooked = true;
  }
  if (!g_arenas_hooked) {
    PyObject_GetArenaAllocator(&g_arenas);
    PyObjectArenaAllocator hook{g_arenas.ctx, allocate_arena, release_arena};
    PyObject_SetArenaAllocator(&hook);
    g_arenas_hooked = true;
  }
}

// A hook that another has wrapped since, as tracemalloc does, has to stay.
inline void uninstall() {
  PyMemAllocatorEx raw;
  PyMem_GetAllocator(PYMEM_DOMAIN_RAW, &raw);
  if (raw.malloc == allocate) {
    PyMem_SetAllocator(PYMEM_DOMAIN_RAW, &g_raw);
    g_raw_hooked = false;
  }
  PyObjectArenaAllocator arenas;
  PyObject_GetArenaAllocator(&arenas);
  if (arenas.alloc == allocate_arena) {
    PyObject_SetArenaAllocator(&g_arenas);
    g_arenas_hooked = false;
  }
}

}  // namespace python

// Tensors from before this call, if the engine has seen any, are taken to be torch's own.
inline PyObject* start(Thread& thread, PyObject*) {
  numpy::g_arrays = new SharedMap<numpy::Array>;  // in a forked child the old one may be locked
  numpy::g_bytes = g_allocations = 0;
  numpy::g_sited_from = numpy::kAlwaysSited;
  int64_t borrowed = 0;
  for (const Block& block : thread.recording.blocks.values())
    if (block.polled && !block.device && block.origin != kInherited) borrowed += block.size;
  g_borrowed = borrowed;
  python::install(thread.recording.forked);
  g_tensor_mark.start(thread.recording.levels[0].allocated);
  g_numpy_mark.start(0);
  g_python_mark.start(python::g_arena_bytes);
  Py_RETURN_NONE;
}

inline PyObject* stop(PyObject*, PyObject*) {
  g_due_allocations = g_due_time = INT64_MAX;
  g_waiting = nullptr;
  numpy::uninstall();
  python::uninstall();
  if (g_recording) numpy::g_arrays->clear();
  Py_RETURN_NONE;
}

// Takes the count of allocations and the time at which the next samples are due.
inline PyObject* schedule(PyObject*, PyObject* args) {
  long long allocations, time;
  if (!PyArg_ParseTuple(args, "LL", &allocations, &time)) return nullptr;
  g_due_allocations = allocations;
  g_due_time = time;
  g_waiting = nullptr;
  Py_RETURN_NONE;
}

// The fields of capture/host/meter.py's `Counters`.
inline PyObject* counters(Thread& thread, PyObject*) {
  struct Info {
    size_t arena, ordblks, smblks, hblks, hblkhd, usmblks, fsmblks, uordblks, fordblks, keepcost;
  };
  static auto ask_malloc = reinterpret_cast<Info (*)()>(dlsym(RTLD_DEFAULT, "mallinfo2"));
  Info info = ask_malloc ? ask_malloc() : Info{};  // glibc has it from 2.33 on
  long long borrowed = g_borrowed, tensors = thread.recording.levels[0].allocated - borrowed;
  return Py_BuildValue("LLLLLLnn", (long long)g_allocations, tensors, borrowed,
                       (long long)numpy::g_bytes, (long long)python::g_raw_bytes,
                       (long long)python::g_arena_bytes, info.uordblks + info.hblkhd,
                       info.fordblks);
}

inline PyObject* tensor_allocations(PyObject*, PyObject*) {
  return PyLong_FromLongLong(g_allocations);
}

inline PyObject* site_every_array(PyObject*, PyObject* on) {
  numpy::g_sited_from = on == Py_True ? numpy::kSmallest : numpy::kAlwaysSited;
  Py_RETURN_NONE;
}

// For each site of live arrays: the site, their bytes and their number.
inline PyObject* array_sites(Thread&, PyObject*) {
  FlatMap<std::array<unsigned long long, 3>> sites;
  for (const numpy::Array& array : numpy::g_arrays->values()) {
    if (!array.site) continue;
    auto& [site, bytes, count] = sites[array.site];
    site = array.site;
    bytes += array.size;
    ++count;
  }
  std::vector<std::array<unsigned long long, 3>> rows;
  sites.for_each([&](auto& row) { rows.push_back(row); });
  return list_of(rows, [](auto& row) { return Py_BuildValue("KKK", row[0], row[1], row[2]); });
}

inline PyMethodDef g_methods[] = {
    {"host_start", while_recording<start>, METH_NOARGS},
    {"host_stop", stop, METH_NOARGS},
    {"host_schedule", schedule, METH_VARARGS},
    {"host_counters", while_recording<counters>, METH_NOARGS},
    {"tensor_allocations", tensor_allocations, METH_NOARGS},
    {"small_object_bytes", python::small_object_bytes, METH_NOARGS},
    {"count_arrays", numpy::count_arrays, METH_O},
    {"site_every_array", site_every_array, METH_O},
    {"array_sites", while_recording<array_sites>, METH_NOARGS},
    {},
};

}  // namespace opscope::host
