#pragma once

#include "cuda/launch.h"
#include "ops/bicubic/kernels.h"

namespace regionops::cuda {

// A Range within one axis, as one load.
struct alignas(8) Span {
  int begin, end;
};

DEVICE Span span_of(Range range) { return {int(range.begin), int(range.end)}; }

void resize_in_two_passes(const BicubicResize& job);

}  // namespace regionops::cuda
