// A maximum along one axis. The first of equal values wins, and so does the last NaN.
#pragma once

#include "cpu/lookahead.h"
#include "geometry/window.h"

namespace regionops::inline CPU_CAPABILITY {

// Values, and the labels of those that have them.
struct Candidates {
  Matrix values, labels;
  Candidates row(int64_t index) const {
    return {values.row(index), labels.present() ? labels.row(index) : labels};
  }
};

// Result o is the maximum over window `outputs.begin + o`. The source starts at pixel `first`.
struct Pass {
  PoolAxis axis;
  Range outputs;
  int64_t first;
  bool number_taps;    // Rather than pixels.
  int64_t label_step;  // What each tap or pixel adds to a label.
  Lookaheads* ahead;   // May be null.
};

// One side of a pass holds T. Labels start in the pass whose source has none, and are finished in the next.
template <class T>
struct MaxPasses {
  // Each pixel is a row of `length` numbers. Labels in `from` have the pitch of its values.
  static void across_rows(const Pass& pass, int64_t length, const Candidates& from, const Candidates& to);

  // Each pixel is one number of each of `rows` rows. Reads up to kOverreach numbers past either end of a row.
  static void within_rows(const Pass& pass, int64_t rows, const Candidates& from, const Candidates& to);

  static constexpr int64_t kOverreach = 128;
  static bool fits_within_rows(const PoolAxis& axis) {
    return axis.stride <= 2 && axis.kernel * axis.dilation + 4 * kLanes<T> <= kOverreach;
  }
};

}  // namespace regionops::inline CPU_CAPABILITY
