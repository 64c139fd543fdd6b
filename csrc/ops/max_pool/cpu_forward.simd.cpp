// A maximum along each axis in turn. Along rows first is the order in which ATen scans a window, so ties and
// NaNs get the same index.
#include "cpu/band_passes.h"
#include "cpu/row_tiles.h"
#include "ops/max_pool/cpu_deep.h"
#include "ops/max_pool/cpu_folding.h"
#include "ops/max_pool/cpu_passes.h"
#include "ops/max_pool/cpu_sliding.h"
#include "ops/max_pool/cpu_striding.h"
#include "ops/max_pool/cpu_wide.h"
#include "ops/max_pool/kernels.h"

namespace regionops {
namespace {

Pass horizontal_pass(const MaxPooling& job, Range outputs, int64_t first, Lookaheads* ahead = nullptr) {
  return {job.x, outputs, first, job.compact(), 1, ahead};
}

Pass vertical_pass(const MaxPooling& job, Range outputs, int64_t first, Lookaheads* ahead = nullptr) {
  return {job.y, outputs, first, job.compact(), job.compact() ? job.x.kernel : job.x.inputs, ahead};
}

Candidates with_pitch(Candidates candidates, int64_t pitch) {
  candidates.values.pitch = candidates.labels.pitch = pitch;
  return candidates;
}

// Room for `size` values, and as many labels if the job has indices.
template <class T>
Candidates candidates_in(const MaxPooling& job, T* memory, int64_t size, int64_t pitch) {
  return {tile_of(memory, pitch), job.indices.present() ? tile_of(memory + size, pitch) : Matrix{}};
}

// Small or narrow planes have rows too short for a vector, so the planes go into the lanes. Returns how many
// rows of outputs at a time, or 0 for other planes.
template <class T>
int64_t strip_in_lanes(const MaxPooling& job) {
  constexpr int64_t kFewPixels = 700, kNarrow = 32;
  if (job.input.depth() > 1 || job.input.planes() < kLanes<T> / 2) return 0;
  // On AVX2 that pays for longer where the horizontal pass would have to take every row.
  const bool every_row = job.indices.present() || job.y.stride == 1;
  const bool longer = kBackend == Backend::avx2 && every_row && job.input.planes() >= 4 * kLanes<T>;
  const int64_t most_pixels = longer ? 3200 : kFewPixels;
  if (job.input.pixels() <= most_pixels) return job.y.outputs;
  const int64_t span = lesser(job.y.inputs, job.y.span());
  if (job.x.inputs > kNarrow || span * job.x.inputs > most_pixels) return 0;
  return ceil_div(greater(kFewPixels / job.x.inputs, 4 * (span - job.y.stride)), job.y.stride);
}

// How many planes go into the lanes. They share each window's bookkeeping, while they fit in cache.
template <class T>
int64_t planes_together(int64_t planes, int64_t pixels, int64_t threads) {
  constexpr int64_t kCachedVectors = kBackend == Backend::avx512 ? 400 : 4800,
                    kMost = kBackend == Backend::avx512 ? 4 : 8;
  const int64_t vectors = ceil_div(planes, kLanes<T>),
                most = clamped<int64_t>(kCachedVectors / pixels, 1, kMost);
  return kLanes<T> * ceil_div(vectors, round_up(ceil_div(vectors, most), threads));
}

template <class T>
void pool_planes_in_lanes(const MaxPooling& job, int64_t strip) {
  const int64_t strips = ceil_div(job.y.outputs, strip), work = 2 * job.input.numel();
  const int64_t tallest = lesser(job.y.inputs, (strip - 1) * job.y.stride + job.y.span());
  const int64_t inputs = tallest * job.x.inputs, between = tallest * job.x.outputs,
                outputs = strip * job.x.outputs;
  const int64_t lanes = planes_together<T>(job.input.planes(), inputs, ceil_div(threads_for(work), strips)),
                row = job.x.outputs * lanes;
  parallel_blocks(ceil_div(job.input.planes(), lanes) * strips, work, [&](Range blocks) {
    Scratch<T> scratch;
    Lookaheads ahead;
    T* memory = scratch.get((2 * greater(inputs, outputs) + 2 * between) * lanes);
    const Candidates source{tile_of(memory + 2 * between * lanes, lanes), {}};
    const Candidates middle = candidates_in(job, memory, between * lanes, lanes);
    const Candidates result = candidates_in(job, source.values.as<T>(), outputs * lanes, lanes);
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const Range planes = block_of(job.input.planes(), lanes, block / strips);
      const Range rows = block_of(job.y.outputs, strip, block % strips), sources = job.y.reach(rows);
      const auto rows_of = [&](const Image& image, Range some) {
        return Matrix{image + planes.begin * image.pixels() + some.begin * image.width, image.pixels()};
      };
      transpose_matrix<T>(rows_of(job.input, sources), source.values, planes.size(),
                          sources.size() * job.x.inputs);
      expect_planes(ahead, job.input, job.pooled, planes, between);
      for (int64_t y = 0; y < sources.size(); ++y) {
        MaxPasses<T>::across_rows(
            horizontal_pass(job, {0, job.x.outputs}, 0, ahead.idle() ? nullptr : &ahead), lanes,
            source.row(y * job.x.inputs), middle.row(y * job.x.outputs));
      }
      MaxPasses<T>::across_rows(vertical_pass(job, rows, sources.begin), row, with_pitch(middle, row),
                                with_pitch(result, row));
      const int64_t count = rows.size() * job.x.outputs;
      transpose_matrix<T>(result.values, rows_of(job.pooled, rows), count, planes.size());
      if (job.indices.present())
        transpose_matrix<T>(result.labels, rows_of(job.indices, rows), count, planes.size());
    }
  });
}

template <class T>
class TiledPooler {
  using Passes = MaxPasses<T>;
  using Workspace = TileWorkspace<T>;
  static constexpr int64_t kTurnedRows = BandPasses<T>::kTurnedRows;

 public:
  explicit TiledPooler(const MaxPooling& job)
      : job_(job),
        tiles_(RowTiles::between<T>(job.input, job.pooled,
                                    job.indices.present() ? 0 : job.x.span() - job.x.stride)),
        depth_(job.input.depth()),
        width_(tiles_.tile_width),
        within_rows_(pools_within_rows(job)) {}

  void run() {
    // Small tiles keep memory busy while they are computed.
    constexpr int64_t kLeastNumbers = 1024;
    const int64_t least_rows =
        round_up(ceil_div(kLeastNumbers, job_.x.inputs * depth_), depth_ >= kLanes<T> ? 1
                                                                  : within_rows_      ? 8
                                                                                      : kTurnedRows);
    // Without indices the order is free, and the horizontal pass is the dearer.
    if (!job_.indices.present()) {
      tiles_.tile_rows = least_rows;
      return tiles_.for_each_tile<Workspace>([&](Range rows, Workspace& workspace) {
        for_each_block([&](Range columns) { values_only(rows, columns, workspace); });
      });
    }
    const int64_t span = lesser(job_.y.inputs, job_.y.span());
    tiles_.tile_rows = round_up(span + 8 * greater<int64_t>(0, span - job_.y.stride), least_rows);
    tiles_.fetches_source = !within_rows_;
    const auto reach = [&](int64_t y) { return job_.y.reach({y, y + 1}); };
    tiles_.for_each_tile<Workspace>(reach, [&](Range rows, Range sources, Workspace& workspace) {
      for_each_block([&](Range columns) { with_indices(rows, sources, columns, workspace); });
    });
  }

 private:
  // AVX2 masks each tap with a blend, so for wide windows it rather turns the rows.
  static bool pools_within_rows(const MaxPooling& job) {
    return job.input.depth() == 1 && Passes::fits_within_rows(job.x) && 4 * job.x.outputs > kLanes<T> &&
           (kBackend != Backend::avx2 || job.x.kernel * job.x.stride < 13);
  }

  template <class Body>
  void for_each_block(Body&& body) const {
    for (int64_t index = 0; index * width_ < job_.x.outputs; ++index)
      body(block_of(job_.x.outputs, width_, index));
  }

  void values_only(Range rows, Range columns, Workspace& workspace) const {
    const Range inputs = job_.x.reach(columns);
    const int64_t pitch = round_up(inputs.size() * depth_, kLanes<T>);
    T* memory = workspace.tile.get(rows.size() * pitch + 2 * Passes::kOverreach) + Passes::kOverreach;
    const Candidates tile{tile_of(memory, pitch), {}};
    tiles_.for_each_plane(rows, [&](int64_t plane, Range within) {
      Passes::across_rows(vertical_pass(job_, within, 0, &workspace.ahead), inputs.size() * depth_,
                          {RowTiles::at(job_.input, plane * job_.y.inputs, inputs.begin), {}},
                          tile.row(plane * job_.y.outputs + within.begin - rows.begin));
    });
    horizontal(tile, rows.size(), columns, {RowTiles::at(job_.pooled, rows.begin, columns.begin), {}}, true,
               workspace);
  }

  void with_indices(Range rows, Range sources, Range columns, Workspace& workspace) const {
    const int64_t pitch = round_up(columns.size() * depth_, kLanes<T>), size = sources.size() * pitch;
    const Candidates tile = candidates_in(job_, workspace.tile.get(2 * size + 1), size, pitch);
    const int64_t rows_around = lesser(sources.begin, job_.input.planes() * job_.y.inputs - sources.end);
    horizontal({RowTiles::at(job_.input, sources.begin, job_.x.reach(columns).begin), {}}, sources.size(),
               columns, tile, rows_around * job_.x.inputs >= Passes::kOverreach, workspace);
    tiles_.for_each_plane(rows, [&](int64_t plane, Range within) {
      const int64_t row = plane * job_.y.outputs + within.begin;
      Passes::across_rows(
          vertical_pass(job_, within, sources.begin - plane * job_.y.inputs, &workspace.ahead),
          columns.size() * depth_, tile,
          {RowTiles::at(job_.pooled, row, columns.begin), RowTiles::at(job_.indices, row, columns.begin)});
    });
  }

  // `from` starts at the first pixel that `columns` reach.
  void horizontal(const Candidates& from, int64_t rows, Range columns, const Candidates& to,
                  bool may_overreach, Workspace& workspace) const {
    const Range inputs = job_.x.reach(columns);
    const Pass pass = horizontal_pass(job_, columns, inputs.begin);
    if (within_rows_ && may_overreach) return Passes::within_rows(pass, rows, from, to);
    if (depth_ >= kLanes<T>) {
      for (int64_t row = 0; row < rows; ++row) {
        Passes::across_rows(pass, depth_, with_pitch(from.row(row), depth_), with_pitch(to.row(row), depth_));
      }
      return;
    }
    const int64_t from_columns = inputs.size() * depth_, to_columns = columns.size() * depth_;
    T* memory = workspace.turned.get((from_columns + 2 * to_columns) * kTurnedRows);
    for (int64_t first = 0; first < rows; first += kTurnedRows) {
      const int64_t count = lesser(kTurnedRows, rows - first), pitch = round_up(count, kLanes<T>);
      const Candidates source{tile_of(memory, pitch), {}};
      const Candidates result = candidates_in(job_, memory + from_columns * pitch, to_columns * pitch, pitch);
      transpose_matrix<T>(from.values.row(first), source.values, count, from_columns);
      Passes::across_rows(pass, depth_ * pitch, with_pitch(source, depth_ * pitch),
                          with_pitch(result, depth_ * pitch));
      transpose_matrix<T>(result.values, to.values.row(first), to_columns, count);
      if (to.labels.present()) transpose_matrix<T>(result.labels, to.labels.row(first), to_columns, count);
    }
  }

  const MaxPooling& job_;
  RowTiles tiles_;
  int64_t depth_, width_;
  bool within_rows_;
};

}  // namespace

template <>
void MaxPoolForward::run<kBackend>() const {
  if (pool_by_sliding(*this)) return;
  const MaxPooling job = folded(*this);
  if (pool_by_striding(job) || pool_wide_windows(job) || pool_deep_windows(job)) return;
  dispatch_real(input.dtype, [&]<class T> {
    const int64_t strip = strip_in_lanes<T>(job);
    strip > 0 ? pool_planes_in_lanes<T>(job, strip) : TiledPooler<T>(job).run();
  });
}

}  // namespace regionops
