// See host_defines.h. Host code needs nothing from this header but that it exists.
#pragma once

#include "host_defines.h"
