// Tells capture/nan_reads.py when `item()` gives the program a NaN, and when it no longer does.
// The number is on the host by then, so no device is waited for.
#pragma once

#include <cmath>

#include "python.h"

namespace opscope::nan_reads {

constexpr size_t kSlots = 64;
inline std::atomic<uint32_t> g_sites[kSlots];  // those whose last number was NaN
inline Request g_request("number_read");
inline thread_local uint32_t t_site = 0;
inline thread_local bool t_nan = false;

inline void on_number(double value, uint32_t site) {
  std::atomic<uint32_t>& slot = g_sites[site % kSlots];
  bool nan = std::isnan(value);
  if (!nan && slot.load(std::memory_order_relaxed) != site) return;
  slot = nan ? site : 0;
  t_site = site;
  t_nan = nan;
  g_request.make(Context::kOperator);
}

inline PyObject* last_read(PyObject*, PyObject*) {
  return Py_BuildValue("IO", t_site, t_nan ? Py_True : Py_False);
}

}  // namespace opscope::nan_reads
