// Applies bands to rows of pixels, each pixel being `depth` numbers.
//
// Every output is its taps' products added in order, whichever path computes it, so layouts agree to the bit.
#pragma once

#include "cpu/band.h"
#include "cpu/lookahead.h"
#include "cpu/scratch.h"
#include "cpu/tiles.h"

namespace regionops::inline CPU_CAPABILITY {

// Rows by number: row i is at `table[i]`, or without a table it is row i - first of the matrix.
struct RowSet : Matrix {
  void* const* table = nullptr;
  int64_t first = 0;

  template <class S>
  INLINE S* at(int64_t index) const {
    return table != nullptr ? static_cast<S*>(table[index]) : as<S>() + (index - first) * pitch;
  }
};

// `read(index)(u)` is vector u of an input.
template <int Count, class T, class Read>
INLINE std::array<Vec<T>, Count> weighted_sum(Taps<T> taps, Read&& read) {
  std::array<Vec<T>, Count> sums;
  unrolled<Count>([&](auto u) INLINE_LAMBDA { sums[u] = Vec<T>(0); });
  for (const Tap<T>& tap : taps) {
    const Vec<T> weight(tap.weight);
    const auto vector = read(tap.index);
    unrolled<Count>([&](auto u) INLINE_LAMBDA { sums[u] = multiply_add(weight, vector(u), sums[u]); });
  }
  return sums;
}

// The vertical passes step `ahead` once for each output.
template <class T>
struct BandPasses {
  // Down the columns: row o of `to` is the sum over band[outputs.begin + o] of the pixels `runs` of `from`.
  // With a `lead`, the numbers that far past those that it reads are fetched as it goes.
  static void vertical(const Band<T>& band, Range outputs, const RowSet& from, std::span<const Range> runs,
                       int64_t depth, Matrix to, Lookaheads& ahead, bool streams = false, int64_t lead = 0);

  // The same for each of `planes` single-channel planes, whose results follow one another in `to`.
  static void vertical_planes(const Band<T>& band, Range outputs, const RowSet& from,
                              std::span<const Range> runs, int64_t planes, int64_t plane_stride, T* to,
                              int64_t to_pitch);

  // The transpose of `vertical`, added to the rows `owned` of `to`.
  static void vertical_transposed(const Band<T>& band, Range outputs, const T* from, int64_t from_pitch,
                                  std::span<const Range> runs, int64_t depth, const RowSet& to, Range owned,
                                  Lookaheads& ahead);

  // Along each of `rows` rows of `inputs` pixels. One of the two sides holds T.
  static void horizontal(const Band<T>& band, Matrix from, int64_t rows, int64_t inputs, int64_t depth,
                         Matrix to, Scratch<T>& scratch);

  // From this many numbers on, `vertical` likes several outputs at once.
  static constexpr int64_t kLongRow = 1024, kLongRowsAtOnce = 8;

  // Shallow pixels cannot fill a vector, so `horizontal` turns this many rows at a time into the lanes.
  static constexpr int64_t kTurnedRows = 2 * kLanes<T>;

  // The stretch of unused pixels that costs less to sum than to skip.
  static constexpr int64_t cheap_gap(int64_t depth) { return greater<int64_t>(2, 4 * kLanes<T> / depth); }
};

}  // namespace regionops::inline CPU_CAPABILITY
