#pragma once

#include "ops/max_pool/kernels.h"

namespace regionops::inline CPU_CAPABILITY {

// The forward on planes for square windows of 2 x 2 to 4 x 4 that abut, or of 3 x 3 at stride 2, with
// one-byte indices or none. Returns whether the job was of that kind.
bool pool_by_striding(const MaxPooling& job);

}  // namespace regionops::inline CPU_CAPABILITY
