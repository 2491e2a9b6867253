// Notices memory that piles up, and asks Python to look for what holds it.
#pragma once

#include "sites.h"

namespace opscope::growth {

inline void on_start(Recording&) {}
inline void on_allocation(Thread&, const Block&, Context) {}
inline void on_free(Thread&, const Block&) {}
inline void on_graph_built(Thread&, const at::RecordFunction&, uint32_t) {}

inline PyMethodDef g_methods[] = {{}};

}  // namespace opscope::growth
