#pragma once

#include "cpu/simd.h"
#include "ops/max_pool/kernels.h"

namespace regionops::inline CPU_CAPABILITY {

// The backward for small square windows at stride 1 that keep the size, with one-byte indices. Returns
// whether `job.input` is complete, which it is not after indices that no forward could have given.
bool add_shifted_gradients(const MaxPooling& job);

}  // namespace regionops::inline CPU_CAPABILITY
