#pragma once

#include "cuda/channels.h"
#include "ops/max_pool/kernels.h"

namespace regionops::cuda {

// The planes of NCHW count as the channels of one image.
struct PoolJob {
  DeviceImage input, pooled;
  Buffer indices;
  PoolAxis y, x;
  bool compact;

  explicit PoolJob(const MaxPooling& job)
      : input(job.input.unbatched()),
        pooled(job.pooled.unbatched()),
        indices(job.indices),
        y(job.y),
        x(job.x),
        compact(job.compact()) {}
};

// An image with one pixel for each `rows` x `columns` of this one.
inline Image coarsened(const Image& image, int rows, int columns) {
  Image coarse = image.unbatched();
  coarse.height = ceil_div(image.height, rows), coarse.width = ceil_div(image.width, columns);
  return coarse;
}

template <class S>
bool all_pack(const MaxPooling& job) {
  constexpr int kWidth = Pack<S>::kSize;
  return can_pack(job.input, kWidth) && can_pack(job.pooled, kWidth) && can_pack(job.indices, kWidth);
}

}  // namespace regionops::cuda
