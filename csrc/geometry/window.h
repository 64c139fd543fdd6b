// The windows of a pooling along one axis.
#pragma once

#include "core/portable.h"

namespace regionops {

struct PoolAxis {
  int64_t inputs, kernel, stride, padding, dilation, outputs;

  // The pixels from a window's first tap to its last.
  HOST_DEVICE constexpr int64_t span() const { return dilation * (kernel - 1) + 1; }

  // What `outputs` must be. Below 1 when no window fits.
  constexpr int64_t count_outputs(bool ceil_mode) const {
    const int64_t slack = inputs + 2 * padding - span();
    if (!ceil_mode) return floor_div(slack, stride) + 1;
    const int64_t last = ceil_div(slack, stride);
    return last * stride >= inputs + padding ? last : last + 1;
  }

  HOST_DEVICE int64_t position(int64_t o, int64_t tap) const { return o * stride - padding + tap * dilation; }

  // The taps of window `o` that fall on real pixels. Dilation can leave none.
  HOST_DEVICE Range taps(int64_t o) const {
    const int64_t start = position(o, 0);
    if (dilation == 1) return {greater<int64_t>(0, -start), lesser(kernel, inputs - start)};
    return {greater<int64_t>(0, ceil_div(-start, dilation)),
            lesser(kernel, ceil_div(inputs - start, dilation))};
  }

  // The windows that hold no padding.
  constexpr Range whole_windows() const {
    return {ceil_div(padding, stride), floor_div(inputs + padding - span(), stride) + 1};
  }

  // The pixels from the start of the first of these windows to the end of the last.
  HOST_DEVICE Range reach(Range windows) const {
    return {clamped<int64_t>(position(windows.begin, 0), 0, inputs),
            clamped<int64_t>(position(windows.end - 1, kernel - 1) + 1, 0, inputs)};
  }

  // The windows that start before the end of `pixels` and end after their start.
  HOST_DEVICE Range windows_over(Range pixels) const {
    return {greater<int64_t>(0, ceil_div(pixels.begin + padding + 1 - span(), stride)),
            lesser(outputs, (pixels.end - 1 + padding) / stride + 1)};
  }
};

}  // namespace regionops
