// Recognises the workspaces that torch keeps for cuBLAS, one for each thread and stream.
//
// They come from the caching allocator like any tensor, so only the C++ stack tells them apart.
// Unwinding it is slow, but a workspace is made the first time that a line needs one.
#pragma once

#include <dlfcn.h>
#include <unwind.h>

#include "recording.h"

namespace opscope::devices::workspaces {

constexpr const char* kMakerNames[] = {
    "_ZN2at4cuda24getCurrentCUDABlasHandleEv",
    "_ZN2at4cuda24getCurrentCUDABlasHandleEb",
    "_ZN2at4cuda22getCUDABlasLtWorkspaceEv",
};
constexpr int kFramesSearched = 20;
constexpr int kSearchesForEachSite = 32;  // an operator may allocate before it calls cuBLAS

inline std::atomic<void*> g_makers[std::size(kMakerNames)];

// It takes the loader's lock, so call it before any allocator reports.
inline void find_makers() {
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  for (size_t i = 0; library && i < std::size(kMakerNames); ++i)
    g_makers[i] = dlsym(library, kMakerNames[i]);
}

// Their sizes are set in KiB, and the least that cuBLAS documents is 128.
inline bool could_be_one(uint64_t size) { return size >= 128 * 1024 && size % 1024 == 0; }

inline bool maker_is_on_stack() {
  struct Search {
    int frames = 0;
    bool found = false;
  } search;
  auto visit = [](_Unwind_Context* context, void* state) {
    auto& search = *static_cast<Search*>(state);
    auto* function = reinterpret_cast<void*>(_Unwind_GetRegionStart(context));
    for (auto& maker : g_makers) search.found |= function && function == maker;
    return search.found || ++search.frames == kFramesSearched ? _URC_END_OF_STACK : _URC_NO_REASON;
  };
  _Unwind_Backtrace(visit, &search);
  return search.found;
}

// Call it while `block` is being allocated.
inline bool recognise(Thread& thread, uint64_t key, const Block& block) {
  DeviceState& state = thread.recording.devices;
  uint64_t where = uint64_t{block.site} << 32 | uint64_t{block.stream} << 8 | block.device;
  where = mix(mix(kHashSeed, at::RecordFunction::currentThreadId()), where) | 1;
  bool search = state.stacks_searched.with(where, [&](auto& searches) {
    uint8_t& count = searches[where];
    return count < kSearchesForEachSite && ++count;
  });
  if (!search || !maker_is_on_stack()) return false;
  state.workspaces.put(key, true);
  return true;
}

// torch drops them around a graph's capture, and any line may then make the next.
inline void on_free(DeviceState& state, uint64_t key) {
  if (state.workspaces.take(key)) state.stacks_searched.clear();
}

}  // namespace opscope::devices::workspaces
