// The spatial index of the point-cloud operators: square cells on the ground plane, wrapped onto a torus.
//
// Wrapping needs no bounds, so a stray point or box far away cannot coarsen the grid. Cells that share a
// slot, like samples of a batch that do, only add candidates for the exact test to reject.
#pragma once

#include "geometry/box3d.h"

namespace regionops {

class PointGrid {
 public:
  // log2 of the slots along a side.
  static constexpr int side_bits_for(int64_t points) {
    int bits = 2;
    while (bits < 12 && (int64_t{4} << (2 * bits)) < points) ++bits;
    return bits;
  }

  // Cells are about half as long as the geometric mean of the boxes.
  HOST_DEVICE PointGrid(int side_bits, int64_t size_exponent_sum, int64_t boxes)
      : bits_(side_bits),
        cells_per_unit_(std::ldexp(1.0, -int(floor_div(size_exponent_sum, greater<int64_t>(boxes, 1))))) {}

  HOST_DEVICE int slots() const { return 1 << (2 * bits_); }

  HOST_DEVICE int slot_of(double x, double y, int64_t sample) const {
    return row_start(cell(y), sample) + (cell(x) & mask());
  }

  // Calls `visit(Range)` with runs of slots that together cover `bounds`, each slot once.
  template <class Bounds, class Visit>
  HOST_DEVICE void for_each_run(Bounds bounds, int64_t sample, Visit&& visit) const {
    const int side = 1 << bits_, top = cell(bounds.y0), left = cell(bounds.x0) & mask();
    const int rows = lesser(cell(bounds.y1) - top + 1, side);
    const int right = left + lesser(cell(bounds.x1) - cell(bounds.x0) + 1, side);
    for (int piece = 0; piece<2 * rows; piece += right> side ? 1 : 2) {
      const int start = row_start(top + piece / 2, sample);
      visit(piece % 2 == 0 ? Range{start + left, start + lesser(right, side)}
                           : Range{start, start + right - side});
    }
  }

 private:
  HOST_DEVICE int mask() const { return (1 << bits_) - 1; }

  // Never falls as the coordinate rises, which is all that the index relies on.
  HOST_DEVICE int cell(double coordinate) const {
    constexpr double kMiddle = 1 << 29;
    return static_cast<int>(clamped(coordinate * cells_per_unit_ + kMiddle, 0.0, 2 * kMiddle));
  }

  HOST_DEVICE int row_start(int row, int64_t sample) const {
    const uint32_t shift = static_cast<uint32_t>(sample) * 0x9E3779B1U >> (32 - bits_);
    return ((row + static_cast<int>(shift)) & mask()) << bits_;
  }

  int bits_;
  double cells_per_unit_;
};

}  // namespace regionops
