#pragma once

#include "ops/max_pool/kernels.h"

namespace regionops::inline CPU_CAPABILITY {

// The forward for windows at stride 1 that keep the width of modest planes, with one-byte indices or none.
// Returns whether the job was of that kind.
bool pool_by_sliding(const MaxPooling& job);

}  // namespace regionops::inline CPU_CAPABILITY
