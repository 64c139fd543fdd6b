#pragma once

#include "ops/max_pool/kernels.h"

namespace regionops::inline CPU_CAPABILITY {

// The forward for windows of 2 x 2 or 3 x 3 at stride 2 on planes, with one-byte indices or none. Returns
// whether the job was of that kind.
bool pool_by_halving(const MaxPooling& job);

}  // namespace regionops::inline CPU_CAPABILITY
