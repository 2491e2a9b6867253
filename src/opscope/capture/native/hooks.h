// Delivers operators to Python hooks.
#pragma once

#include "operators.h"

namespace opscope::hooks {

inline PyMethodDef g_methods[] = {{}};

}  // namespace opscope::hooks
