#pragma once

#include "cpu/simd.h"
#include "ops/max_pool/kernels.h"

namespace regionops::inline CPU_CAPABILITY {

// The same memory and the same indices, in a shape that fills the lanes better.
inline MaxPooling folded(MaxPooling job) {
  if (job.x.kernel > 1) return job;
  const int64_t lanes = dispatch_real(job.input.dtype, []<class T> { return kLanes<T>; });
  const int64_t depth = job.input.depth(), row_size = job.x.inputs * depth;
  if (row_size == 1) {  // A column is a row.
    std::swap(job.y, job.x);
    for (Image* image : {&job.input, &job.pooled, &job.indices}) std::swap(image->height, image->width);
  } else if (job.x.stride == 1 && job.compact() && depth < 8 * lanes &&
             row_size >= lanes) {  // A row is a pixel.
    job.x.inputs = job.x.outputs = 1;
    for (Image* image : {&job.input, &job.pooled, &job.indices})
      *image = {*image, image->planes(), row_size, image->height, 1, true};
  }
  return job;
}

}  // namespace regionops::inline CPU_CAPABILITY
