#pragma once

#include "cpu/simd.h"
#include "ops/max_pool/kernels.h"

namespace regionops::inline CPU_CAPABILITY {

// The forward on planes for wide windows that overlap little and hold no padding. Returns whether the job was
// of that kind.
bool pool_wide_windows(const MaxPooling& job);

}  // namespace regionops::inline CPU_CAPABILITY
