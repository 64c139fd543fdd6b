#pragma once

#include "ops/max_pool/kernels.h"

namespace regionops::inline CPU_CAPABILITY {

// The forward on planes for windows 2 to 4 wide that abut, or 3 wide at stride 2, that are square or one row,
// with one-byte indices or none. Returns whether the job was of that kind.
bool pool_by_striding(const MaxPooling& job);

}  // namespace regionops::inline CPU_CAPABILITY
