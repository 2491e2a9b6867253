// Notices memory that grows, and asks Python to look for what holds it.
// capture/fallback/growth.py does the same for the Python engine, and explains the signals.
#pragma once

#include "graphs.h"
#include "sites.h"

// Its own header would add seconds to the build.
namespace torch::autograd {
TORCH_API int get_current_graph_task_id();
}

namespace opscope::growth {

enum Signal { kCount, kDepth, kSize, kLoop, kSignals };

// Threads that share a site may lose a count. That only moves a scan, so no lock is paid for.
struct Count {
  uint32_t get() const { return value.load(std::memory_order_relaxed); }
  uint32_t set(uint32_t number) { return value.store(number, std::memory_order_relaxed), number; }
  std::atomic<uint32_t> value;
};

struct alignas(64) Track {
  Count site;  // the latest to raise a signal: sites share a track once there are very many
  Count counts[kSignals];
  Count scanned[kLoop];  // the counts at the last scan
  Count live;
  Count run;      // the latest run of the site
  Count tallest;  // the most blocks that were live when one began
  Count deepest;
  Count largest;
};

constexpr uint32_t kTracks = 1 << 16;
constexpr uint32_t kFirstScan = 4, kLargerBlocks = 6, kFirstLoop = 5, kLongRun = 25;

inline Track g_tracks[kTracks];
inline Count g_tracks_used, g_loop_due;
inline std::atomic<bool> g_wanted{false};
inline Request g_scan("holders");

inline uint32_t due_after(Signal signal, uint32_t count) {
  if (signal == kSize) return std::max(2 * count, kLargerBlocks);
  return !count ? kFirstScan : count < 25 ? 2 * count - 1 : 4 * count;
}

inline Track& track_of(uint32_t site) {
  uint32_t index = site % kTracks;
  if (index >= g_tracks_used.get()) g_tracks_used.set(index + 1);
  Track& track = g_tracks[index];
  track.site.set(site);
  return track;
}

// A kernel may be half way through changing a tensor, so the scan waits for Python to run again.
[[gnu::noinline]] inline void want_scan() {
  g_wanted = true;
  g_scan.make(Context::kLocked);
}

inline void raise(Track& track, Signal signal) {
  uint32_t count = track.counts[signal].set(track.counts[signal].get() + 1);
  if (count == due_after(signal, track.scanned[signal].get())) want_scan();
}

inline void on_start() {
  memset(static_cast<void*>(g_tracks), 0, g_tracks_used.get() * sizeof(Track));
  g_tracks_used.set(0);
  g_loop_due.set(kFirstLoop);
  g_wanted = false;
}

// One operator, or one backward pass, makes several blocks at a site with nothing kept.
inline uint32_t run_of(Thread& thread, uint32_t site, uint32_t live) {
  if (thread.backward.node) return torch::autograd::get_current_graph_task_id() + 1;
  if (thread.op.function) return thread.op.began;
  static thread_local uint32_t last_site, runs;
  return runs += std::exchange(last_site, site) != site || live >= kLongRun;
}

inline void on_allocation(Thread& thread, const Block& block) {
  if (!block.site || is_segment(block.origin)) return;
  Track& track = track_of(block.site);
  uint32_t live = track.live.set(track.live.get() + 1);
  if (uint32_t run = run_of(thread, block.site, live); run != track.run.get()) {
    track.run.set(run);
    if (live > track.tallest.get()) {
      track.tallest.set(live);
      raise(track, kCount);
    }
  }
  if (uint32_t size = block.size >> 6; size > track.largest.get()) {
    track.largest.set(size);
    if (live > 1) raise(track, kSize);
  }
}

inline void on_free(const Block& block) {
  Track& track = g_tracks[block.site % kTracks];
  uint32_t live = track.live.get();
  if (!live || is_segment(block.origin)) return;
  track.live.set(live - 1);
  if (track.counts[kLoop].set(track.counts[kLoop].get() + 1) == g_loop_due.get()) {
    g_loop_due.set(2 * g_loop_due.get());
    want_scan();
  }
}

inline void on_graph_built(const at::RecordFunction& function, uint32_t site) {
  if (function.outputs().empty() || !function.outputs()[0].isTensor()) return;
  uint64_t depth = graphs::depth_behind(function.outputs()[0].toTensor());
  if (depth <= g_tracks[site % kTracks].deepest.get()) return;
  Track& track = track_of(site);
  track.deepest.set(depth);
  raise(track, kDepth);
}

// The main thread may be waiting for this one, and so not run Python until it is too late.
inline void after_operator() {
  if (g_wanted.load(std::memory_order_relaxed) && PyGILState_GetThisThreadState() &&
      PyThread_get_thread_ident() != g_main_thread && g_wanted.exchange(false))
    g_scan.make(Context::kOperator);
}

// Sites that are nearly due come too, so that one scan serves all the sites of a leak.
inline PyObject* take_growth(Thread&, PyObject*) {
  g_wanted = false;
  PyObject* rows = PyList_New(0);
  auto add = [&](Track& track, int signal) {
    PyObject* row = Py_BuildValue("IiI", track.site.get(), signal, track.counts[signal].get());
    if (row) PyList_Append(rows, row);
    Py_XDECREF(row);
  };
  for (uint32_t index = 0; rows && index < g_tracks_used.get(); ++index) {
    Track& track = g_tracks[index];
    for (Signal signal : {kCount, kDepth, kSize}) {
      uint32_t count = track.counts[signal].get();
      uint32_t due = due_after(signal, track.scanned[signal].get());
      if (count < due - due / 4) continue;
      add(track, signal);
      track.scanned[signal].set(std::max(count, due));
    }
  }
  return rows;
}

inline PyObject* node_site(Thread&, PyObject* args) {
  unsigned long long sequence;
  if (!PyArg_ParseTuple(args, "K", &sequence)) return nullptr;
  return PyLong_FromLong(forward_site(at::RecordFunction::currentThreadId(), sequence));
}

// The live blocks of the given sites, and those of at least the given size.
inline PyObject* growing_blocks(Thread& thread, PyObject* args) {
  PyObject* wanted;
  unsigned long long large;
  if (!PyArg_ParseTuple(args, "O!K", &PyList_Type, &wanted, &large)) return nullptr;
  std::unordered_set<uint32_t> sites;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(wanted); ++i)
    sites.insert(PyLong_AsUnsignedLong(PyList_GET_ITEM(wanted, i)));
  std::vector<Block> blocks = thread.recording.blocks.values();
  std::erase_if(blocks, [&](const Block& block) {
    return is_segment(block.origin) || (block.size < large && !sites.count(block.site));
  });
  return list_of(blocks, block_tuple);
}

inline PyMethodDef g_methods[] = {
    {"take_growth", while_recording<take_growth>, METH_NOARGS},
    {"node_site", while_recording<node_site>, METH_VARARGS},
    {"growing_blocks", while_recording<growing_blocks>, METH_VARARGS},
    {},
};

}  // namespace opscope::growth
