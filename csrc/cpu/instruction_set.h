#pragma once

#include "core/backend.h"

namespace regionops {

// The best that this CPU has, unless REGIONOPS_CPU names another.
Backend instruction_set();

}  // namespace regionops
