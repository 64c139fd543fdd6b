#pragma once

#include <optional>

#include "cpu/simd.h"
#include "ops/max_pool/kernels.h"

namespace regionops::inline CPU_CAPABILITY {

// Overwrites `job.input`, and returns how many indices named a pixel; the others are ignored. Does nothing
// for a job that is better scattered.
std::optional<int64_t> gather_gradients(const MaxPooling& job);

}  // namespace regionops::inline CPU_CAPABILITY
