#include "cpu/band_passes.h"

#include "cpu/lanes.h"

namespace regionops::inline CPU_CAPABILITY {
namespace {

// `input(index)` points to the numbers of an input.
template <class T, class Group, class Input, class D>
INLINE void sum_group(Taps<T> taps, Group group, Input&& input, D* to) {
  // If it is const, GCC 12 can leave it on the stack.
  auto sums = weighted_sum<Group::kCount>(taps, [&](int index) INLINE_LAMBDA {
    return [&group, from = input(index)](int u) INLINE_LAMBDA { return group.get(from, u); };
  });
  each(group, [&](auto u) INLINE_LAMBDA { group.put(to, u, sums[u]); });
}

// One vector from each of Count rows.
template <int Count, class T, class Group, class Input, class D>
INLINE void sum_rows(Taps<T> taps, Group group, Input&& input, int64_t from_pitch, D* to, int64_t to_pitch) {
  auto sums = weighted_sum<Count>(taps, [&](int index) INLINE_LAMBDA {
    return [&, from = input(index)](int u) INLINE_LAMBDA { return group.get(from + u * from_pitch, 0); };
  });
  unrolled<Count>([&](auto u) INLINE_LAMBDA { group.put(to + u * to_pitch, 0, sums[u]); });
}

// Asks for a later group of a long row.
template <class T, class S>
INLINE void fetch_further(const S* row, int64_t first) {
  constexpr int64_t kLead = 256;
  for (int64_t i = 0; i < kMostVectors * kLanes<T>; i += 64 / sizeof(S)) fetch_ahead<kLead>(row, first + i);
}

// `row_at(index)` points to a row.
template <class T, class RowAt, class D>
void sum_columns(const Band<T>& band, Range outputs, const RowAt row_at, std::span<const Range> runs,
                 int64_t depth, D* to, int64_t to_pitch, Lookaheads& ahead) {
  for (const Range run : runs) {
    const int64_t length = run.size() * depth, start = run.begin * depth;
    const bool stepping = run.begin == runs[0].begin && !ahead.idle();
    const auto row = [row_at, start](int index) INLINE_LAMBDA { return row_at(index) + start; };
    // Short rows take all the outputs through one group, and longer ones are written in the order of memory.
    // Rows too long for the nearest cache take a few outputs, whose streams the hardware does not follow.
    const bool long_rows = length >= BandPasses<T>::kLongRow;
    const bool grows = long_rows && band.reach(outputs).size() < outputs.size();
    const int64_t together = length <= kMostVectors * kLanes<T> ? outputs.size()
                             : long_rows                        ? BandPasses<T>::kLongRowsAtOnce
                                                                : 1;
    for (int64_t first = outputs.begin; first < outputs.end; first += together) {
      const int64_t end = lesser(first + together, outputs.end);
      cover<T>(length, [&](auto group) INLINE_LAMBDA {
        D* target = to + (first - outputs.begin) * to_pitch;
        for (int64_t output = first; output < end; ++output, target += to_pitch) {
          if (stepping && group.first == 0) ahead.step();
          const Taps<T> taps = band[output];
          if (long_rows && grows) fetch_further<T>(target, group.first);
          if (long_rows && !grows && taps.size() >= 2) {
            for (const Tap<T>& tap : taps.last(2)) fetch_further<T>(row(tap.index), group.first);
          }
          sum_group(taps, group, row, target);
        }
      });
    }
    to += length;
  }
}

template <class T, class S, class D>
void sum_deep_pixels(const Band<T>& band, const S* from, int64_t from_pitch, int64_t rows, int64_t depth,
                     D* to, int64_t to_pitch) {
  const int64_t outputs = band.outputs();
  if (depth == kLanes<T>) {
    for_each_run<kMostVectors>(rows, [&](int64_t first, auto count) INLINE_LAMBDA {
      const auto pixel = [&](int index)
                             INLINE_LAMBDA { return from + first * from_pitch + index * kLanes<T>; };
      for (int64_t output = 0; output < outputs; ++output) {
        sum_rows<decltype(count)::value>(band[output], Whole<T, 1>{0, 0}, pixel, from_pitch,
                                         to + first * to_pitch + output * kLanes<T>, to_pitch);
      }
    });
    return;
  }
  for (int64_t row = 0; row < rows; ++row, from += from_pitch, to += to_pitch) {
    const auto pixel = [&](int index) INLINE_LAMBDA { return from + index * depth; };
    cover<T>(depth, [&](auto group) INLINE_LAMBDA {
      for (int64_t output = 0; output < outputs; ++output)
        sum_group(band[output], group, pixel, to + output * depth);
    });
  }
}

}  // namespace

template <class T>
void BandPasses<T>::vertical(const Band<T>& band, Range outputs, const RowSet& from,
                             std::span<const Range> runs, int64_t depth, Matrix to, Lookaheads& ahead) {
  if (from.table != nullptr) {
    const auto row_at = [table = from.table](int index)
                            INLINE_LAMBDA { return static_cast<const T*>(table[index]); };
    return sum_columns(band, outputs, row_at, runs, depth, to.as<T>(), to.pitch, ahead);
  }
  dispatch_pair<T>(from, to, [&]<class S, class D>() {
    const auto row_at = [rows = from.as<const S>(), skipped = from.first * from.pitch, pitch = from.pitch](
                            int index) INLINE_LAMBDA { return rows + (index * pitch - skipped); };
    sum_columns(band, outputs, row_at, runs, depth, to.as<D>(), to.pitch, ahead);
  });
}

template <class T>
void BandPasses<T>::vertical_planes(const Band<T>& band, Range outputs, const RowSet& from,
                                    std::span<const Range> runs, int64_t planes, int64_t plane_stride, T* to,
                                    int64_t to_pitch) {
  constexpr int kPlanes = 4;
  const int64_t to_stride = outputs.size() * to_pitch;
  dispatch_storage<T>(from.dtype, [&]<class S>() {
    for_each_run<kPlanes>(planes, [&](int64_t first, auto count) INLINE_LAMBDA {
      for (int64_t output = outputs.begin; output < outputs.end; ++output) {
        T* target = to + first * to_stride + (output - outputs.begin) * to_pitch;
        for (const Range run : runs) {
          const auto row = [&](int y) INLINE_LAMBDA {
            return from.at<const S>(y) + first * plane_stride + run.begin;
          };
          partition<T>(run.size(), [&](auto group) INLINE_LAMBDA {
            sum_rows<decltype(count)::value>(band[output], group, row, plane_stride, target, to_stride);
          });
          target += run.size();
        }
      }
    });
  });
}

template <class T>
void BandPasses<T>::vertical_transposed(const Band<T>& band, Range outputs, const T* from, int64_t from_pitch,
                                        std::span<const Range> runs, int64_t depth, const RowSet& to,
                                        Range owned, Lookaheads& ahead) {
  for (const Range run : runs) {
    for (int64_t output = outputs.begin; output < outputs.end; ++output) {
      if (run.begin == runs[0].begin) ahead.step();
      const T* source = from + (output - outputs.begin) * from_pitch;
      for (const Tap<T>& tap : band[output]) {
        if (!owned.holds(tap.index)) continue;
        T* target = to.at<T>(tap.index) + run.begin * depth;
        const Vec<T> weight(tap.weight);
        partition<T>(run.size() * depth, [&](auto group) INLINE_LAMBDA {
          group.put(target, 0, multiply_add(weight, group.get(source, 0), group.get(target, 0)));
        });
      }
    }
    from += run.size() * depth;
  }
}

template <class T>
void BandPasses<T>::horizontal(const Band<T>& band, Matrix from, int64_t rows, int64_t inputs, int64_t depth,
                               Matrix to, Scratch<T>& scratch) {
  if (depth >= kLanes<T>) {
    return dispatch_pair<T>(from, to, [&]<class S, class D>() {
      sum_deep_pixels(band, from.as<const S>(), from.pitch, rows, depth, to.as<D>(), to.pitch);
    });
  }
  const int64_t from_columns = inputs * depth, to_columns = band.outputs() * depth;
  T* turned = scratch.get((from_columns + to_columns) * kTurnedRows);
  for (int64_t first = 0; first < rows; first += kTurnedRows) {
    const int64_t count = lesser(kTurnedRows, rows - first), pitch = round_up(count, kLanes<T>);
    T* summed = turned + from_columns * pitch;
    if (count < pitch) std::memset(turned, 0, from_columns * pitch * sizeof(T));  // Stale denormals are slow.
    transpose_matrix<T>(from.row(first), tile_of(turned, pitch), count, from_columns);
    sum_deep_pixels<T, T, T>(band, turned, 0, 1, depth * pitch, summed, 0);
    transpose_matrix<T>(tile_of(summed, pitch), to.row(first), to_columns, count);
  }
}

template struct BandPasses<float>;
template struct BandPasses<double>;

}  // namespace regionops::inline CPU_CAPABILITY
