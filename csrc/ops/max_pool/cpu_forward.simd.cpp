// A maximum along each axis in turn. Along rows first is the order in which ATen scans a window, so ties and
// NaNs get the same index.
#include "cpu/band_passes.h"
#include "cpu/row_tiles.h"
#include "ops/max_pool/cpu_passes.h"
#include "ops/max_pool/cpu_sliding.h"
#include "ops/max_pool/cpu_striding.h"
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

// Small planes have rows too short for a vector, so whole planes go into the lanes.
template <class T>
bool has_small_planes(const MaxPooling& job) {
  // On AVX2 that pays for longer where the horizontal pass would have to take every row.
  const bool every_row = job.indices.present() || job.y.stride == 1;
  const bool longer = kBackend == Backend::avx2 && every_row && job.input.planes() >= 4 * kLanes<T>;
  return job.input.depth() == 1 && job.input.planes() >= kLanes<T> / 2 &&
         job.input.pixels() <= (longer ? 3200 : 700);
}

// How many planes go into the lanes. They share each window's bookkeeping, while they fit in cache.
template <class T>
int64_t planes_together(const MaxPooling& job, int64_t threads) {
  constexpr int64_t kCachedVectors = kBackend == Backend::avx512 ? 400 : 4800,
                    kMost = kBackend == Backend::avx512 ? 4 : 8;
  const int64_t vectors = ceil_div(job.input.planes(), kLanes<T>),
                most = clamped<int64_t>(kCachedVectors / job.input.pixels(), 1, kMost);
  return kLanes<T> * ceil_div(vectors, round_up(ceil_div(vectors, most), threads));
}

template <class T>
void pool_small_planes(const MaxPooling& job) {
  const int64_t inputs = job.input.pixels(), between = job.y.inputs * job.x.outputs,
                outputs = job.pooled.pixels();
  const int64_t work = 2 * job.input.numel(), lanes = planes_together<T>(job, threads_for(work)),
                row = job.x.outputs * lanes;
  parallel_blocks(ceil_div(job.input.planes(), lanes), work, [&](Range blocks) {
    Scratch<T> scratch;
    Lookaheads ahead;
    T* memory = scratch.get((2 * greater(inputs, outputs) + 2 * between) * lanes);
    const Candidates source{tile_of(memory + 2 * between * lanes, lanes), {}};
    const Candidates middle = candidates_in(job, memory, between * lanes, lanes);
    const Candidates result = candidates_in(job, source.values.as<T>(), outputs * lanes, lanes);
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const Range planes = block_of(job.input.planes(), lanes, block);
      const auto rows_of = [&](const Image& image) {
        return Matrix{image + planes.begin * image.pixels(), image.pixels()};
      };
      transpose_matrix<T>(rows_of(job.input), source.values, planes.size(), inputs);
      expect_planes(ahead, job.input, job.pooled, planes, between);
      for (int64_t y = 0; y < job.y.inputs; ++y) {
        MaxPasses<T>::across_rows(
            horizontal_pass(job, {0, job.x.outputs}, 0, ahead.idle() ? nullptr : &ahead), lanes,
            source.row(y * job.x.inputs), middle.row(y * job.x.outputs));
      }
      MaxPasses<T>::across_rows(vertical_pass(job, {0, job.y.outputs}, 0), row, with_pitch(middle, row),
                                with_pitch(result, row));
      transpose_matrix<T>(result.values, rows_of(job.pooled), outputs, planes.size());
      if (job.indices.present())
        transpose_matrix<T>(result.labels, rows_of(job.indices), outputs, planes.size());
    }
  });
}

// Two passes save little where windows barely overlap, and deep pixels need no turning.
template <class T>
bool has_separate_deep_windows(const MaxPooling& job) {
  const int64_t taps = job.y.kernel * job.x.kernel;
  const int64_t rows_each = ceil_div(job.y.reach({0, job.y.outputs}).size(), job.y.outputs);
  // Each window costs some bookkeeping, which at stride 1 the passes share along a whole row.
  const int64_t least_vectors = job.y.stride == 1 && job.x.stride == 1 ? 8 : 1;
  const int64_t most_taps = kBackend == Backend::avx2 && !job.indices.present() ? 16 : UINT8_MAX;
  return job.input.depth() >= least_vectors * kLanes<T> && taps <= most_taps &&
         2 * taps < 3 * (rows_each * job.x.kernel + job.y.kernel);
}

template <class T>
void pool_whole_windows(const MaxPooling& job) {
  const RowTiles tiles{job.input, job.pooled, job.x.outputs};
  parallel_blocks(
      job.pooled.planes() * job.y.outputs, job.input.numel() + job.pooled.numel(), [&](Range rows) {
        Lookaheads ahead;
        tiles.for_each_plane(rows, [&](int64_t plane, Range within) {
          const int64_t row = plane * job.y.outputs + within.begin;
          const Candidates to{RowTiles::at(job.pooled, row, 0),
                              job.indices.present() ? RowTiles::at(job.indices, row, 0) : Matrix{}};
          MaxPasses<T>::whole_windows(
              vertical_pass(job, within, 0, Lookahead::pays_for(job.input) ? &ahead : nullptr),
              horizontal_pass(job, {0, job.x.outputs}, 0), job.input.depth(),
              RowTiles::at(job.input, plane * job.y.inputs, 0), to);
        });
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
    const int64_t least_rows = depth_ >= kLanes<T> ? 1 : within_rows_ ? 8 : kTurnedRows;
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
  if (pool_by_striding(*this) || pool_by_sliding(*this)) return;
  dispatch_real(input.dtype, [&]<class T> {
    if (has_separate_deep_windows<T>(*this)) return pool_whole_windows<T>(*this);
    has_small_planes<T>(*this) ? pool_small_planes<T>(*this) : TiledPooler<T>(*this).run();
  });
}

}  // namespace regionops
