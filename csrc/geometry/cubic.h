// The taps of a bicubic resize along one axis. Positions are float64: float32 loses 1% at 100,000 pixels.
#pragma once

#include <cmath>

#include "core/portable.h"

namespace regionops {

HOST_DEVICE double cubic_kernel(double distance, double a) {
  const double d = std::fabs(distance);
  if (d <= 1) return ((a + 2) * d - (a + 3)) * d * d + 1;
  return d < 2 ? a * (d - 1) * (d - 2) * (d - 2) : 0;
}

class CubicAxis {
 public:
  // A `scale` of 0 means none.
  CubicAxis(int64_t inputs, int64_t outputs, bool align_corners, double scale, bool antialias)
      : inputs_(inputs), outputs_(outputs), align_corners_(align_corners), antialias_(antialias) {
    if (align_corners) {
      ratio_ = outputs > 1 ? double(inputs - 1) / double(outputs - 1) : 0;
    } else {
      ratio_ = scale > 0 ? 1 / scale : double(inputs) / double(outputs);
    }
  }

  bool operator==(const CubicAxis&) const = default;

  HOST_DEVICE int64_t inputs() const { return inputs_; }
  HOST_DEVICE int64_t outputs() const { return outputs_; }

  bool changes_nothing() const {
    return inputs_ == outputs_ && (ratio_ == 1 || (align_corners_ && inputs_ == 1));
  }

  // The windows of later outputs are empty, which only a scale that does not fit the sizes brings about.
  HOST_DEVICE int64_t live_outputs() const {
    if (!antialias_ || ratio_ < 1) return outputs_;
    return static_cast<int64_t>(lesser(double(outputs_), double(inputs_) / ratio_ + 3));
  }

  // No window is longer.
  HOST_DEVICE int64_t most_taps() const {
    return static_cast<int64_t>(lesser(double(inputs_), antialias_ ? std::ceil(4 * stretch()) + 1 : 4));
  }

  // The inputs that output `o` reads. Both ends rise with `o`.
  HOST_DEVICE Range window(int64_t o) const {
    const double at = centre(o), size = double(inputs_);
    const auto index = [](double value, double most) {
      return static_cast<int64_t>(clamped(value, 0.0, most));
    };
    if (antialias_) return {index(at - 2 * stretch() + 0.5, size), index(at + 2 * stretch() + 0.5, size)};
    return {index(std::floor(at) - 1, size - 1), index(std::floor(at) + 2, size - 1) + 1};
  }

  // The outputs that read any of `inputs`.
  HOST_DEVICE Range readers(Range inputs) const {
    const int64_t live = live_outputs();
    const int64_t begin =
        partition_point({0, live}, [&](int64_t o) { return window(o).end <= inputs.begin; });
    return {begin, partition_point({begin, live}, [&](int64_t o) { return window(o).begin < inputs.end; })};
  }

  // No `count` consecutive outputs read a longer run of inputs.
  int64_t most_read_by(int64_t count) const {
    return static_cast<int64_t>(
        lesser(double(inputs_), std::ceil(double(count - 1) * ratio_) + 1 + most_taps()));
  }

  // No `count` consecutive inputs have more readers. Outputs past the end all read the last input.
  int64_t most_readers_of(int64_t count) const {
    const double within = lesser(double(outputs_), double(count + most_taps()) / ratio_ + 2);
    return greater(static_cast<int64_t>(within), readers({inputs_ - count, inputs_}).size());
  }

  // Calls `emit(input, weight)` for each input of the window in turn.
  template <class Emit>
  HOST_DEVICE void for_each_tap(int64_t o, Emit&& emit) const {
    const Range taps = window(o);
    const double at = centre(o);
    if (antialias_) {
      const double shrink = 1 / stretch();
      const auto weight = [&](int64_t j) { return cubic_kernel((double(j) + 0.5 - at) * shrink, -0.5); };
      double total = 0;
      for (int64_t j = taps.begin; j < taps.end; ++j) total += weight(j);
      const double normalise = total != 0 ? 1 / total : 1;
      for (int64_t j = taps.begin; j < taps.end; ++j) emit(j, weight(j) * normalise);
      return;
    }
    // Taps past an edge pile up on the edge pixel.
    const double base = std::floor(at);
    double weight = 0;
    int64_t j = taps.begin;
    for (int tap = -1; tap <= 2; ++tap) {
      weight += cubic_kernel(at - base - tap, -0.75);
      if (tap == 2 || (j + 1 < taps.end && base + tap >= double(j))) {
        emit(j++, weight);
        weight = 0;
      }
    }
  }

 private:
  HOST_DEVICE double stretch() const { return greater(ratio_, 1.0); }
  HOST_DEVICE double centre(int64_t o) const {
    if (antialias_) return ratio_ * (double(o) + 0.5);
    return align_corners_ ? ratio_ * double(o) : ratio_ * (double(o) + 0.5) - 0.5;
  }

  int64_t inputs_, outputs_;
  double ratio_;
  bool align_corners_, antialias_;
};

}  // namespace regionops
