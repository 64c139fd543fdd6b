// The mean over upright boxes. The samples of a bin merge into one short list of weights per axis, which a
// block works out once in shared memory for all its channels.
#pragma once

#include "ops/roi_align/cuda_boxes.h"

namespace regionops::cuda {

inline constexpr int kSide = 16;

// Boxes cut into patches of at most kSide x kSide bins, so that their weights fit in shared memory.
class Patches {
 public:
  struct Patch {
    int64_t k;
    Range rows, columns;
  };

  explicit Patches(const Image& pooled)
      : across_(ceil_div(pooled.width, kSide)),
        down_(ceil_div(pooled.height, kSide)),
        count_(pooled.pixels() > 0 ? pooled.batch * down_.value() * across_.value() : 0),
        height_(pooled.height),
        width_(pooled.width) {}

  int64_t count() const { return count_; }

  DEVICE Patch operator[](int64_t number) const {
    const auto [strip, column] = across_.divide(number);
    const auto [k, row] = down_.divide(strip);
    return {k, block_of(height_, kSide, row), block_of(width_, kSide, column)};
  }

 private:
  Divisor across_, down_;
  int64_t count_, height_, width_;
};

// Line `line` of a patch is bin row `line`, or from kSide on a bin column. Calls `emit(pixel, weight)`.
template <class G, class Emit>
DEVICE void for_each_line_tap(const Roi<G>& roi, const Patches::Patch& patch,
                              const Boxes<kMaxLevels>::Map& map, int line, Emit&& emit) {
  const bool down = line < kSide;
  const Range bins = down ? patch.rows : patch.columns;
  const int64_t bin = bins.begin + line % kSide;
  const BinAxis<G> axis = down ? roi.y : roi.x;
  if (bin < bins.end) for_each_bin_tap(axis, int(bin), down ? map.height : map.width, emit);
}

}  // namespace regionops::cuda
