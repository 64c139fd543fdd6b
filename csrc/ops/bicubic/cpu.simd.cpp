// Two banded passes, on tiles that stay in cache. The horizontal pass is the dearer, so it runs where there
// are fewer rows.
#include "cpu/band_passes.h"
#include "cpu/lane_band.h"
#include "cpu/row_tiles.h"
#include "cpu/streaming.h"
#include "ops/bicubic/kernels.h"

namespace regionops {
namespace {

template <class T>
Band<T> band_of(const CubicAxis& axis, bool transposed, std::pmr::memory_resource* memory) {
  Band<T> band(axis.outputs(),
               lesser(axis.outputs() * axis.most_taps(), 6 * (axis.inputs() + axis.outputs())), memory);
  for (int64_t output = 0; output < axis.outputs(); ++output) {
    axis.for_each_tap(output, [&](int64_t input, double weight) { band.add(input, T(weight)); });
    band.end_output();
  }
  if (transposed) return band.transposed(axis.inputs());
  return band;
}

// The band along the rows, which is often the same as `y`.
template <class T>
Band<T> row_band(const BicubicResize& job, const Band<T>& y, std::pmr::memory_resource* memory) {
  return job.x == job.y ? y.slice({0, y.outputs()}) : band_of<T>(job.x, job.transposed, memory);
}

bool is_vertical_first(const BicubicResize& job) { return job.to.height <= job.from.height; }

int64_t overlap_of(const BicubicResize& job) {
  if (!is_vertical_first(job)) return 0;
  return job.transposed ? job.x.most_readers_of(1) : job.x.most_taps();
}

// Some columns of the result, and the columns of the source that they read.
template <class T>
struct ColumnBlock {
  Range outputs;
  Band<T> band;
  Band<T>::Gathered inputs;
  std::optional<LaneBand<T>> in_lanes;

  void apply(Matrix from, int64_t rows, int64_t depth, Matrix to, TileWorkspace<T>& workspace) const {
    if (in_lanes) return in_lanes->apply(from, rows, to, workspace.ahead);
    BandPasses<T>::horizontal(band, from, rows, inputs.size, depth, to, workspace.turned);
  }
};

template <class T>
class Resizer {
  using Passes = BandPasses<T>;
  using Workspace = TileWorkspace<T>;

 public:
  explicit Resizer(const BicubicResize& job)
      : tiles_(RowTiles::between<T>(job.from, job.to, overlap_of(job))),
        depth_(job.from.depth()),
        vertical_first_(is_vertical_first(job)),
        y_(band_of<T>(job.y, job.transposed, &memory_)) {
    const Band<T> x = row_band(job, y_, &memory_);
    const int64_t width = tiles_.tile_width;
    for (int64_t index = 0; index * width < job.to.width; ++index) {
      const Range outputs = block_of(job.to.width, width, index);
      Band<T> band = x.slice(outputs);
      auto inputs = band.compact(vertical_first_ ? Passes::cheap_gap(depth_) : job.from.width);
      const int64_t cost_of_turning =
          (5 * (inputs.size + outputs.size()) + 2 * band.tap_count()) * depth_ / kLanes<T> +
          8 * LaneBand<T>::kStepCost;
      auto in_lanes = LaneBand<T>::of(band, inputs.size, depth_, cost_of_turning, &memory_);
      blocks_.push_back({outputs, std::move(band), std::move(inputs), std::move(in_lanes)});
    }
    tiles_.tile_rows = tile_rows();
    tiles_.fetches_source = y_.tap_count() >= job.from.height;
    lead_ = tiles_.fetches_source ? source_lead() : 0;
    if (lead_ > 0) tiles_.fetches_source = false;
    tiles_.fetches_result = vertical_first_ || sparse_ || !streams(job.to);
    for (const ColumnBlock<T>& block : blocks_) {
      if (block.in_lanes)
        tiles_.more_steps +=
            std::ssize(block.in_lanes->pieces()) * tiles_.tile_rows / LaneBand<T>::kRowsAtOnce;
    }
  }

  void run() const {
    if (vertical_first_) {
      return tiles_.for_each_tile<Workspace>([&](Range rows, Workspace& workspace) {
        for (const ColumnBlock<T>& block : blocks_) shrink(rows, block, workspace);
      });
    }
    const auto reach = [&](int64_t y) { return y_.reach({y, y + 1}); };
    tiles_.for_each_tile<Workspace>(reach, [&](Range rows, Range sources, Workspace& workspace) {
      if (sparse_) zero_rows(rows);
      for (const ColumnBlock<T>& block : blocks_) grow(rows, sources, block, workspace);
    });
  }

 private:
  // Each row is streamed on its own, so most of its cache lines must be whole.
  static bool streams(const Image& to) {
    const int64_t row = to.width * to.depth() * size_of(to.dtype);
    return Streamer::pays_for(to.numel() * size_of(to.dtype)) && row >= (row % 64 == 0 ? 256 : 1024);
  }

  // Turned rows step no Lookahead, which would then fetch in bursts. So a vertical pass that comes first
  // fetches for itself, at least an output and some KiB ahead.
  int64_t source_lead() const {
    constexpr int64_t kShortestRow = 192, kLeastLead = 1024;
    const Image &from = tiles_.from, &to = tiles_.to;
    const int64_t row = blocks_[0].inputs.size * depth_;
    if (!vertical_first_ || blocks_[0].in_lanes || row < kShortestRow || !Lookahead::pays_for(from, to))
      return 0;
    return from.width * depth_ * greater(ceil_div(from.height, to.height), ceil_div(kLeastLead, row));
  }

  // A vertical pass that comes second needs some rows of the tile before, which are computed again.
  int64_t tile_rows() const {
    constexpr int64_t kNearBytes = 12 << 10, kFarBytes = 256 << 10;
    const ColumnBlock<T>& block = blocks_[0];
    const int64_t row_bytes =
        (vertical_first_ ? block.inputs.size : block.outputs.size()) * depth_ * sizeof(T);
    if (block.in_lanes) {
      const int64_t rows = clamped<int64_t>(kNearBytes / row_bytes, vertical_first_ ? 1 : 32, 128);
      return round_up(rows, LaneBand<T>::kRowsAtOnce);
    }
    if (depth_ < kLanes<T>) return Passes::kTurnedRows;
    if (!vertical_first_) return clamped<int64_t>(kFarBytes / row_bytes, 12, 32);
    return block.inputs.size * depth_ >= Passes::kLongRow && row_bytes <= kFarBytes ? Passes::kLongRowsAtOnce
                                                                                    : 1;
  }

  void shrink(Range rows, const ColumnBlock<T>& block, Workspace& workspace) const {
    const Image &from = tiles_.from, &to = tiles_.to;
    const int64_t pitch = round_up(block.inputs.size * depth_, kLanes<T>);
    const Matrix tile = tile_of(workspace.tile.get(rows.size() * pitch), pitch);
    tiles_.for_each_plane(rows, [&](int64_t plane, Range within) {
      Passes::vertical(y_, within, {RowTiles::at(from, plane * from.height, 0)}, block.inputs.runs, depth_,
                       tile.row(plane * to.height + within.begin - rows.begin), workspace.ahead, false,
                       lead_);
    });
    block.apply(tile, rows.size(), depth_, RowTiles::at(to, rows.begin, block.outputs.begin), workspace);
  }

  void zero_rows(Range rows) const {
    const Image& to = tiles_.to;
    const Image all_rows{to, 1, depth_, to.planes() * to.height, to.width, to.channels_last};
    zero_for_good(all_rows, {0, {0, depth_}, {rows.begin * to.width, rows.end * to.width}});
  }

  // Calls `body(Range)` on these rows, except those that were zeroed for good.
  template <class Body>
  void for_each_stretch(Range rows, Body&& body) const {
    if (!sparse_) return body(rows);
    for (int64_t y = rows.begin; y < rows.end; ++y) {
      const int64_t first = y;
      while (y < rows.end && !y_[y].empty()) ++y;
      if (y > first) body(Range{first, y});
    }
  }

  void grow(Range rows, Range sources, const ColumnBlock<T>& block, Workspace& workspace) const {
    const Image &from = tiles_.from, &to = tiles_.to;
    const int64_t pitch = round_up(block.outputs.size() * depth_, kLanes<T>);
    const Matrix tile = tile_of(workspace.tile.get(sources.size() * pitch), pitch);
    const int64_t left = block.inputs.runs.empty() ? 0 : block.inputs.runs[0].begin;
    block.apply(RowTiles::at(from, sources.begin, left), sources.size(), depth_, tile, workspace);
    const Range all{0, block.outputs.size()};
    tiles_.for_each_plane(rows, [&](int64_t plane, Range within) {
      for_each_stretch(within, [&](Range part) {
        Passes::vertical(y_, part, {tile, nullptr, sources.begin - plane * from.height}, {&all, 1}, depth_,
                         RowTiles::at(to, plane * to.height + part.begin, block.outputs.begin),
                         workspace.ahead, !tiles_.fetches_result);
      });
    });
  }

  std::pmr::monotonic_buffer_resource memory_{size_t{16} << 10};
  RowTiles tiles_;
  int64_t depth_, lead_ = 0;
  bool vertical_first_;
  Band<T> y_;
  // Most rows are zero, which is fastest to write in long runs.
  bool sparse_ = 2 * y_.tap_count() <= y_.outputs();
  std::vector<ColumnBlock<T>> blocks_;
};

// Small or narrow planes go into the lanes. Returns how many rows of the result at a time, or 0 for others.
template <class T>
int64_t strip_in_lanes(const BicubicResize& job) {
  const Image &from = job.from, &to = job.to;
  if (from.depth() > 1 || from.planes() < kLanes<T>) return 0;
  // Turning both sides pays unless one is far the larger. AVX-512 permutes well, and keeps it for short rows.
  constexpr int64_t kMostPixels = kBackend == Backend::avx512 ? 400 : 6400;
  const int64_t height = greater(from.height, to.height), width = greater(from.width, to.width);
  if (height * width <= lesser(kMostPixels, 256 + 12 * lesser(from.pixels(), to.pixels()))) return to.height;
  constexpr int64_t kNarrow = 12, kMostZoom = 12, kStripPixels = 400;
  // Neighbouring strips share up to four rows of the shorter side.
  const int64_t zoom = ceil_div(height, lesser(from.height, to.height));
  if (width > kNarrow || zoom > kMostZoom) return 0;
  return lesser(to.height, greater(kStripPixels / width, 16 * zoom) * to.height / height);
}

// The passes come in Resizer's order, so the bits are the same.
template <class T>
void resize_planes_in_lanes(const BicubicResize& job, int64_t strip) {
  const Image &from = job.from, &to = job.to;
  std::pmr::monotonic_buffer_resource memory;
  const Band<T> y = band_of<T>(job.y, job.transposed, &memory), x = row_band(job, y, &memory);
  const int64_t strips = ceil_div(to.height, strip), width = greater(from.width, to.width);
  const int64_t lanes = kLanes<T> * clamped<int64_t>(400 / (greater(from.height, to.height) * width), 1, 4);
  parallel_blocks(
      ceil_div(from.planes(), lanes) * strips, 2 * (from.numel() + to.numel()), [&](Range blocks) {
        TileWorkspace<T> workspace;
        for (int64_t block = blocks.begin; block < blocks.end; ++block) {
          const Range planes = block_of(from.planes(), lanes, block / strips),
                      rows = block_of(to.height, strip, block % strips);
          const Range sources = strips == 1 ? Range{0, from.height} : y.reach(rows);
          const int64_t room = greater(sources.size(), rows.size()) * width * lanes;
          T *values = workspace.tile.get(2 * room), *spare = values + room;
          const auto down = [&](Range columns) {
            const int64_t pitch = columns.size() * lanes;
            BandPasses<T>::vertical(y, rows, {tile_of(values, pitch), nullptr, sources.begin}, {&columns, 1},
                                    lanes, tile_of(spare, pitch), workspace.ahead);
            std::swap(values, spare);
          };
          const auto along = [&](int64_t count) {
            BandPasses<T>::horizontal(x, tile_of(values, from.width * lanes), count, from.width, lanes,
                                      tile_of(spare, to.width * lanes), workspace.turned);
            std::swap(values, spare);
          };
          if (planes.size() < lanes) std::fill_n(values, sources.size() * from.width * lanes, T(0));
          read_patch(from.unbatched(), {0, planes, {sources.begin * from.width, sources.end * from.width}},
                     values, lanes);
          expect_planes(workspace.ahead, from, to, planes, to.height);
          if (is_vertical_first(job)) {
            down({0, from.width}), along(rows.size());
          } else {
            along(sources.size()), down({0, to.width});
          }
          write_patch(to.unbatched(), {0, planes, {rows.begin * to.width, rows.end * to.width}}, values,
                      lanes);
        }
      });
}

}  // namespace

template <>
void BicubicResize::run<kBackend>() const {
  dispatch_real(from.dtype, [&]<class T> {
    const int64_t strip = strip_in_lanes<T>(*this);
    strip > 0 ? resize_planes_in_lanes<T>(*this, strip) : Resizer<T>(*this).run();
  });
}

}  // namespace regionops
