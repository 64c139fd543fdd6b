// A maximum along each axis in turn. Rows first, then columns, is the order in which ATen scans a window, so ties
// and NaNs get the same index.
#include <limits>

#include "cpu/band_passes.h"
#include "cpu/lanes.h"
#include "cpu/row_tiles.h"
#include "ops/max_pool/kernels.h"

namespace regionops {
namespace {

constexpr int64_t kNoTap = INT32_MIN;  // Stays negative when the other axis adds its part.

// Values, and the labels of those that have them.
struct Candidates {
  Matrix values, labels;
  Candidates row(int64_t index) const { return {values.row(index), labels.present() ? labels.row(index) : labels}; }
};

// One pass: row o of the result is the maximum over window `outputs.begin + o`, whose pixel i is row i - first.
struct Pass {
  PoolAxis axis;
  Range outputs;
  int64_t first;
  int64_t length;      // Of a row.
  bool number_taps;    // Rather than pixels.
  int64_t label_step;  // What each tap or pixel adds to a label.
};

enum class Labels : uint8_t { none, start, finish };

template <Labels Mode, class T, class S, class D, class I, class Group>
INLINE void reduce_window(const Pass& pass, int64_t o, const Candidates& from, D* to, I* to_labels, Group group) {
  const Range taps = pass.axis.taps(o);
  Values<Group> best, winner;
  if (taps.empty()) [[unlikely]] {
    best.fill(Vec<T>(-std::numeric_limits<T>::infinity()));
    winner.fill(Vec<T>(label<T>(kNoTap)));
  } else {
    const int64_t pixel = pass.axis.position(o, taps.begin), step = pass.axis.dilation * from.values.pitch;
    const int64_t label_step = (pass.number_taps ? 1 : pass.axis.dilation) * pass.label_step;
    int64_t at = (pixel - pass.first) * from.values.pitch;
    int64_t number = (pass.number_taps ? taps.begin : pixel) * pass.label_step;
    const auto label_at = [&](int u) INLINE_LAMBDA {
      if constexpr (Mode != Labels::finish) return Vec<T>(label<T>(number));
      return std::bit_cast<Vec<T>>(native_labels(group.get(from.labels.as<const T>() + at, u)) + Label<T>(number));
    };
    each(group, [&](auto u) INLINE_LAMBDA {
      best[u] = group.get(from.values.as<const S>() + at, u);
      if constexpr (Mode != Labels::none) winner[u] = label_at(u);
    });
    for (int64_t left = taps.size() - 1; left > 0; --left) {
      at += step;
      number += label_step;
      each(group, [&](auto u) INLINE_LAMBDA {
        const Vec<T> value = group.get(from.values.as<const S>() + at, u);
        const auto better = (native(value) > native(best[u])) | (native(value) != native(value));
        best[u] = choose(better, value, best[u]);
        if constexpr (Mode != Labels::none) winner[u] = choose(better, label_at(u), winner[u]);
      });
    }
  }
  each(group, [&](auto u) INLINE_LAMBDA {
    group.put(to, u, best[u]);
    if constexpr (Mode == Labels::finish) winner[u] = choose(native_labels(winner[u]) < 0, Vec<T>(label<T>(-1)), winner[u]);
    if constexpr (Mode != Labels::none) group.put(to_labels, u, winner[u]);
  });
}

template <Labels Mode, class T, class S, class D, class I = T>
void reduce_windows(const Pass pass, const Candidates from, const Candidates to) {
  constexpr int kVectors = kBackend == Backend::baseline ? 1 : 4;
  const auto reduce = [&](int64_t o, auto group) INLINE_LAMBDA {
    const int64_t row = o - pass.outputs.begin;
    reduce_window<Mode, T, S>(pass, o, from, to.values.as<D>() + row * to.values.pitch,
                              to.labels.as<I>() + row * to.labels.pitch, group);
  };
  if (pass.length <= kVectors * kLanes<T>) {
    return cover<T, kVectors>(pass.length, [&](auto group) INLINE_LAMBDA {
      for (int64_t o = pass.outputs.begin; o < pass.outputs.end; ++o) reduce(o, group);
    });
  }
  for (int64_t o = pass.outputs.begin; o < pass.outputs.end; ++o) {
    cover<T, kVectors>(pass.length, [&](auto group) INLINE_LAMBDA { reduce(o, group); });
  }
}

// One of the two sides holds T. Labels in `from` have the pitch of its values.
template <class T>
void run_pass(const Pass& pass, const Candidates& from, const Candidates& to) {
  if (from.labels.present()) {
    return dispatch_storage<T>(to.values.dtype, [&]<class D>() {
      dispatch_integer(to.labels.dtype, [&]<class I>() { reduce_windows<Labels::finish, T, T, D, I>(pass, from, to); });
    });
  }
  if (to.values.dtype != kRealDType<T>) {
    return dispatch_storage<T>(to.values.dtype, [&]<class D>() { reduce_windows<Labels::none, T, T, D>(pass, from, to); });
  }
  dispatch_storage<T>(from.values.dtype, [&]<class S>() {
    to.labels.present() ? reduce_windows<Labels::start, T, S, T>(pass, from, to)
                        : reduce_windows<Labels::none, T, S, T>(pass, from, to);
  });
}

template <class T>
class Pooler {
  static constexpr int64_t kTurnedRows = BandPasses<T>::kTurnedRows;

 public:
  explicit Pooler(const MaxPooling& job)
      : job_(job), tiles_{job.input, job.pooled}, depth_(job.input.depth()), width_(tiles_.tile_width<T>()) {}

  void run() {
    // Without indices the order is free, and the horizontal pass is the dearer.
    if (!job_.indices.present()) {
      tiles_.tile_rows = depth_ < kLanes<T> ? kTurnedRows : 1;
      return tiles_.for_each_tile<Workspace>([&](Range rows, Workspace& workspace) {
        for_each_block([&](Range columns) { values_only(rows, columns, workspace); });
      });
    }
    const int64_t span = lesser(job_.y.inputs, job_.y.dilation * (job_.y.kernel - 1) + 1);
    const int64_t overlap = greater<int64_t>(0, span - job_.y.stride);
    tiles_.tile_rows = depth_ < kLanes<T> ? round_up(span + 3 * overlap, kTurnedRows) : span + 8 * overlap;
    const auto reach = [&](int64_t y) { return job_.y.reach({y, y + 1}); };
    tiles_.for_each_tile<Workspace>(reach, [&](Range rows, Range sources, Workspace& workspace) {
      for_each_block([&](Range columns) { with_indices(rows, sources, columns, workspace); });
    });
  }

 private:
  struct Workspace {
    Scratch<T> tile, turned;
  };

  template <class Body>
  void for_each_block(Body&& body) const {
    for (int64_t index = 0; index * width_ < job_.x.outputs; ++index) body(block_of(job_.x.outputs, width_, index));
  }

  void values_only(Range rows, Range columns, Workspace& workspace) const {
    const Range inputs = job_.x.reach(columns);
    const int64_t pitch = round_up(inputs.size() * depth_, kLanes<T>);
    const Candidates tile{tile_of(workspace.tile.get(rows.size() * pitch), pitch), {}};
    tiles_.for_each_plane(rows, [&](int64_t plane, Range within) {
      run_pass<T>({job_.y, within, 0, inputs.size() * depth_, false, 0},
                  {RowTiles::at(job_.input, plane * job_.y.inputs, inputs.begin), {}},
                  tile.row(plane * job_.y.outputs + within.begin - rows.begin));
    });
    horizontal(tile, rows.size(), columns, {RowTiles::at(job_.pooled, rows.begin, columns.begin), {}}, workspace);
  }

  void with_indices(Range rows, Range sources, Range columns, Workspace& workspace) const {
    const int64_t pitch = round_up(columns.size() * depth_, kLanes<T>), size = sources.size() * pitch;
    T* memory = workspace.tile.get(2 * size + 1);
    const Candidates tile{tile_of(memory, pitch), tile_of(memory + size, pitch)};
    horizontal({RowTiles::at(job_.input, sources.begin, job_.x.reach(columns).begin), {}}, sources.size(), columns,
               tile, workspace);
    tiles_.for_each_plane(rows, [&](int64_t plane, Range within) {
      const int64_t row = plane * job_.y.outputs + within.begin;
      run_pass<T>({job_.y, within, sources.begin - plane * job_.y.inputs, columns.size() * depth_, job_.compact(),
                   job_.compact() ? job_.x.kernel : job_.x.inputs},
                  tile, {RowTiles::at(job_.pooled, row, columns.begin), RowTiles::at(job_.indices, row, columns.begin)});
    });
  }

  // `from` starts at the first pixel that `columns` reach.
  void horizontal(const Candidates& from, int64_t rows, Range columns, const Candidates& to,
                  Workspace& workspace) const {
    const Range inputs = job_.x.reach(columns);
    const auto along = [&](Candidates source, Candidates target, int64_t depth) {
      source.values.pitch = target.values.pitch = target.labels.pitch = depth;
      run_pass<T>({job_.x, columns, inputs.begin, depth, job_.compact(), 1}, source, target);
    };
    if (depth_ >= kLanes<T>) {
      for (int64_t row = 0; row < rows; ++row) along(from.row(row), to.row(row), depth_);
      return;
    }
    const int64_t from_columns = inputs.size() * depth_, to_columns = columns.size() * depth_;
    T* memory = workspace.turned.get((from_columns + 2 * to_columns) * kTurnedRows);
    for (int64_t first = 0; first < rows; first += kTurnedRows) {
      const int64_t count = lesser(kTurnedRows, rows - first), pitch = round_up(count, kLanes<T>);
      const Matrix turned = tile_of(memory, pitch), values = turned.row(from_columns);
      const Matrix labels = to.labels.present() ? values.row(to_columns) : Matrix{};
      transpose_matrix<T>(from.values.row(first), turned, count, from_columns);
      along({turned, {}}, {values, labels}, depth_ * pitch);
      transpose_matrix<T>(values, to.values.row(first), to_columns, count);
      if (labels.present()) transpose_matrix<T>(labels, to.labels.row(first), to_columns, count);
    }
  }

  const MaxPooling& job_;
  RowTiles tiles_;
  int64_t depth_, width_;
};

}  // namespace

template <>
void MaxPoolForward::run<kBackend>() const {
  dispatch_real(input.dtype, [&]<class T>() { Pooler<T>(*this).run(); });
}

}  // namespace regionops
