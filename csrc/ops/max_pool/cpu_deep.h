#pragma once

#include "cpu/simd.h"
#include "ops/max_pool/kernels.h"

namespace regionops::inline CPU_CAPABILITY {

// The forward for pixels at least a vector deep, with windows that overlap little. Returns whether the job
// was of that kind.
bool pool_deep_windows(const MaxPooling& job);

}  // namespace regionops::inline CPU_CAPABILITY
