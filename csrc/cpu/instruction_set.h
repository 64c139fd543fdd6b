#pragma once

#include "core/backend.h"

namespace regionops {

inline constexpr Backend kNewestBuilt = Backend::REGIONOPS_NEWEST_SET;

// The best that this CPU and this build have, unless REGIONOPS_CPU names another.
Backend instruction_set();

}  // namespace regionops
