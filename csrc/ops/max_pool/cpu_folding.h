#pragma once

#include "cpu/simd.h"
#include "ops/max_pool/kernels.h"

namespace regionops::inline CPU_CAPABILITY {

// The same memory and the same indices, in a shape that fills the lanes better.
inline MaxPooling folded(MaxPooling job) {
  if (job.x.kernel > 1) return job;
  // In numbers. Shorter rows are better left in small planes, and deeper pixels need no help.
  constexpr int64_t kShortestRow = 24, kDeepPixel = 64;
  const int64_t depth = job.input.depth(), row_size = job.x.inputs * depth;
  if (row_size == 1) {  // A column is a row.
    job.x = std::exchange(job.y, PoolAxis{1, 1, 1, 0, 1, 1});
    for (Image* image : {&job.input, &job.pooled, &job.indices}) std::swap(image->height, image->width);
  } else if (job.x.stride == 1 && job.compact() && depth < kDeepPixel && row_size >= kShortestRow) {
    job.x.inputs = job.x.outputs = 1;  // A row is a pixel.
    for (Image* image : {&job.input, &job.pooled, &job.indices})
      *image = {*image, image->planes(), row_size, image->height, 1, true};
  }
  return job;
}

}  // namespace regionops::inline CPU_CAPABILITY
