#include "cpu/band_passes.h"

#include "cpu/lanes.h"
#include "cpu/streaming.h"

namespace regionops::inline CPU_CAPABILITY {
namespace {

// `input(index)` points to the numbers of an input.
template <class T, class Group, class Input, class D>
INLINE void sum_group(Taps<T> taps, Group group, Input&& input, D* to) {
  // If it is const, GCC can leave it on the stack.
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

constexpr int64_t kUsualLead = 512;   // In numbers.
constexpr int kShortRow = 4;          // In vectors.
constexpr size_t kStreamedRow = 256;  // The fewest bytes.

// Writes the last `count` lanes alone.
template <class T, class D>
INLINE void store_last(D* to, Vec<T> v, int64_t count) {
  std::array<T, 2 * kLanes<T>> lanes{};
  store(lanes.data(), v);
  store(to + kLanes<T> - count, load<T>(&lanes[kLanes<T> - count]), count);
}

// What a vertical pass does about memory as it goes along a row.
enum class Traffic : uint8_t { plain, fetch_source, fetch_result, stream_result };

// A stretch of columns, in all the rows. `row(index)` points to it in a row of the source.
template <class Row, class D>
struct Stretch {
  Row row;
  int64_t length;
  D* to;
  int64_t to_pitch;
  Lookaheads* ahead;          // May be null.
  int64_t lead = kUsualLead;  // How far past its rows Traffic::fetch_source fetches.
};

// Computes outputs for as long as they have Count taps, which stay in registers. Returns the next one.
template <int Count, Traffic How, class T, class Row, class D>
[[gnu::noinline]] int64_t sum_along(const Band<T>& band, Range outputs, const Stretch<Row, D> stretch) {
  constexpr int64_t kRowsAhead = 4;
  const int64_t length = stretch.length, last = length - kLanes<T>;
  int64_t end = outputs.begin + 1;
  while (end < outputs.end && band[end].size() == Count) ++end;
  const Tap<T>* taps = band[outputs.begin].data();
  D* to = stretch.to;
  for (int64_t left = end - outputs.begin; left > 0; --left, taps += Count, to += stretch.to_pitch) {
    if (stretch.ahead != nullptr) stretch.ahead->step();
    std::array<Vec<T>, Count> weights;
    std::array<decltype(stretch.row(0)), Count> rows;
#pragma GCC unroll 16
    for (int i = 0; i < Count; ++i) weights[i] = Vec<T>(taps[i].weight), rows[i] = stretch.row(taps[i].index);
    const auto sum_at = [&](int64_t at) INLINE_LAMBDA {
      Vec<T> sum(0);
#pragma GCC unroll 16
      for (int i = 0; i < Count; ++i) {
        sum = multiply_add(weights[i], load<T>(rows[i] + at), sum);
        if (How == Traffic::fetch_source && i + greater(2, (Count + 3) / 4) >= Count)
          fetch_ahead<0>(rows[i], at + stretch.lead);
      }
      if (How == Traffic::fetch_result) fetch_ahead<kUsualLead>(to, at);
      return sum;
    };
    int64_t at = 0;
    if constexpr (How == Traffic::stream_result) {
      const Range lines = whole_lines(to, length);
      if (lines.begin > 0) fetch_ahead<0>(to, kRowsAhead * stretch.to_pitch);
      if (lines.end < length) fetch_ahead<0>(to, kRowsAhead * stretch.to_pitch + length);
      for (; at < lines.begin; at += kLanes<T>)
        store(to + at, sum_at(at), lesser(kLanes<T>, lines.begin - at));
      for (at = lines.begin; at < lines.end; at += kLanes<T>) stream(to + at, sum_at(at));
      for (; at < last; at += kLanes<T>) store(to + at, sum_at(at));
      if (at < length) store_last(to + last, sum_at(last), length - at);
    } else {
      for (; at < last; at += kLanes<T>) store(to + at, sum_at(at));
      store(to + last, sum_at(last));
    }
  }
  return end;
}

template <bool Fetches, class T, class Row, class D>
[[gnu::noinline]] void sum_many_taps(Taps<T> taps, const Stretch<Row, D> stretch) {
  if (stretch.ahead != nullptr) stretch.ahead->step();
  cover<T>(stretch.length, [&]<class Group>(Group group) INLINE_LAMBDA {
    if constexpr (Fetches) {  // A quarter of the rows are new to the next output.
      for (const Tap<T>& tap : taps.last(ceil_div(std::ssize(taps), 4))) {
        const auto* row = stretch.row(tap.index);
        for (int64_t i = 0; i < Group::kCount * kLanes<T>; i += 64 / sizeof *row)
          fetch_ahead<0>(row, group.first + i + stretch.lead);
      }
    }
    sum_group(taps, group, stretch.row, stretch.to);
  });
}

template <Traffic How, class T, class Row, class D>
void sum_stretch(const Band<T>& band, Range outputs, Stretch<Row, D> stretch) {
  // The last two kinds are for a result that grows, whose taps are few.
  constexpr int kMostTaps = How == Traffic::plain || How == Traffic::fetch_source ? 10 : 6;
  constexpr auto kByTaps = []<int... I>(std::integer_sequence<int, I...>) {
    return std::array{sum_along<I + 1, How, T, Row, D>...};
  }(std::make_integer_sequence<int, kMostTaps>{});
  while (!outputs.empty()) {
    const Taps<T> taps = band[outputs.begin];
    int64_t next = outputs.begin + 1;
    if (taps.size() - 1 < kMostTaps) {
      next = kByTaps[taps.size() - 1](band, outputs, stretch);
    } else {
      sum_many_taps<How == Traffic::fetch_source>(taps, stretch);
    }
    stretch.to += (next - std::exchange(outputs.begin, next)) * stretch.to_pitch;
  }
}

// The hardware does not follow the streams of these. Where outputs share most of their inputs, a few take a
// piece at a time, which stays in the nearest cache. `stretch_from(first number)` runs to the rows' end.
template <class T, class StretchFrom>
void sum_long_rows(const Band<T>& band, Range outputs, StretchFrom&& stretch_from) {
  constexpr int64_t kPiece = 512;
  const int64_t length = stretch_from(0).length, inputs = band.reach(outputs).size();
  const bool shared = band.tap_count(outputs) > 2 * (inputs + outputs.size());
  const bool grows = shared && inputs < outputs.size();
  const int64_t piece = shared ? round_up(length / (length / kPiece), kLanes<T>) : length;
  for (int64_t first = outputs.begin; first < outputs.end; first += BandPasses<T>::kLongRowsAtOnce) {
    const Range some{first, lesser(first + BandPasses<T>::kLongRowsAtOnce, outputs.end)};
    for (int64_t at = 0; at < length; at += piece) {
      auto stretch = stretch_from(lesser(at, length - kLanes<T>));
      stretch.length = lesser(stretch.length, piece);
      stretch.to += (first - outputs.begin) * stretch.to_pitch;
      grows ? sum_stretch<Traffic::fetch_result>(band, some, stretch)
            : sum_stretch<Traffic::fetch_source>(band, some, stretch);
    }
  }
}

// `rows_from(first number)(index)` points into a row.
template <class T, class RowsFrom, class D>
void sum_columns(const Band<T>& band, Range outputs, const RowsFrom rows_from, std::span<const Range> runs,
                 int64_t depth, D* to, int64_t to_pitch, Lookaheads& ahead, bool streams, int64_t lead) {
  constexpr bool kFromTile = std::is_same_v<decltype(rows_from(0)(0)), const T*>;
  constexpr Traffic kStreamed = kCanStream && kFromTile ? Traffic::stream_result : Traffic::plain;
  for (const Range run : runs) {
    const int64_t length = run.size() * depth, start = run.begin * depth;
    Lookaheads* stepped = run.begin == runs[0].begin && !ahead.idle() ? &ahead : nullptr;
    if (streams && length * sizeof(D) >= kStreamedRow) {
      sum_stretch<kStreamed>(band, outputs, Stretch{rows_from(start), length, to, to_pitch, stepped});
    } else if (length <= kShortRow * kLanes<T>) {
      cover<T, kShortRow>(length, [&, row = rows_from(start)](auto group) INLINE_LAMBDA {
        for (int64_t output = outputs.begin; output < outputs.end; ++output) {
          if (stepped != nullptr) stepped->step();
          sum_group(band[output], group, row, to + (output - outputs.begin) * to_pitch);
        }
      });
    } else if (length < BandPasses<T>::kLongRow && lead > 0) {
      sum_stretch<Traffic::fetch_source>(band, outputs,
                                         Stretch{rows_from(start), length, to, to_pitch, stepped, lead});
    } else if (length < BandPasses<T>::kLongRow) {
      sum_stretch<Traffic::plain>(band, outputs, Stretch{rows_from(start), length, to, to_pitch, stepped});
    } else {
      sum_long_rows(band, outputs, [&](int64_t at) {
        return Stretch{rows_from(start + at), length - at, to + at, to_pitch, at == 0 ? stepped : nullptr};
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
                             std::span<const Range> runs, int64_t depth, Matrix to, Lookaheads& ahead,
                             bool streams, int64_t lead) {
  if (from.table != nullptr) {
    const auto rows_from = [table = from.table](int64_t first) INLINE_LAMBDA {
      return [=](int index) INLINE_LAMBDA { return static_cast<const T*>(table[index]) + first; };
    };
    return sum_columns(band, outputs, rows_from, runs, depth, to.as<T>(), to.pitch, ahead, streams, lead);
  }
  dispatch_pair<T>(from, to, [&]<class S, class D> {
    const auto rows_from = [&from](int64_t first) INLINE_LAMBDA {
      // As a number, because row 0 need not exist.
      const uintptr_t origin =
          reinterpret_cast<uintptr_t>(from.data) + (first - from.first * from.pitch) * sizeof(S);
      return [origin, step = from.pitch * sizeof(S)](int index)
                 INLINE_LAMBDA { return std::bit_cast<const S*>(origin + index * step); };
    };
    sum_columns(band, outputs, rows_from, runs, depth, to.as<D>(), to.pitch, ahead, streams, lead);
  });
}

template <class T>
void BandPasses<T>::vertical_planes(const Band<T>& band, Range outputs, const RowSet& from,
                                    std::span<const Range> runs, int64_t planes, int64_t plane_stride, T* to,
                                    int64_t to_pitch) {
  constexpr int kPlanes = 4;
  const int64_t to_stride = outputs.size() * to_pitch;
  dispatch_storage<T>(from.dtype, [&]<class S> {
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
      partition<T, kMostVectors>(run.size() * depth, [&]<class Group>(Group group) INLINE_LAMBDA {
        Values<Group> values;
        each(group, [&](auto u) INLINE_LAMBDA { values[u] = group.get(source, u); });
        for (const Tap<T>& tap : band[output]) {
          if (!owned.holds(tap.index)) continue;
          T* target = to.at<T>(tap.index) + run.begin * depth;
          const Vec<T> weight(tap.weight);
          each(group, [&](auto u) INLINE_LAMBDA {
            group.put(target, u, multiply_add(weight, values[u], group.get(target, u)));
          });
        }
      });
    }
    from += run.size() * depth;
  }
}

template <class T>
void BandPasses<T>::horizontal(const Band<T>& band, Matrix from, int64_t rows, int64_t inputs, int64_t depth,
                               Matrix to, Scratch<T>& scratch) {
  if (depth >= kLanes<T>) {
    return dispatch_pair<T>(from, to, [&]<class S, class D> {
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
