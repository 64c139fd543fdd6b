// Follows indices. They are decoded and checked in vectors; the additions are scattered, one number each.
//
// A task owns a strip of rows in a few planes and adds, in row order, the outputs whose windows reach it.
#include <atomic>
#include <vector>

#include "core/error.h"
#include "cpu/lanes.h"
#include "cpu/parallel.h"
#include "cpu/scratch.h"
#include "cpu/tiles.h"
#include "ops/max_pool/kernels.h"

namespace regionops {
namespace {

constexpr int64_t kPlanesAtOnce = 4;  // Neighbours often share a winner; other planes hide the wait for it.
constexpr int64_t kStripNumbers = 2048, kChunkNumbers = 512;

// Turns the indices of a few rows of outputs into pixels, or -1.
class Decoder {
 public:
  explicit Decoder(const MaxPooling& job)
      : job_(job),
        row_size_(job.x.outputs * job.pooled.depth()),
        rows_(clamped<int64_t>(kChunkNumbers / row_size_, 1, job.y.outputs)) {
    const auto fits = [](const PoolAxis& axis) {
      return axis.dilation * axis.kernel + axis.inputs + axis.stride < kMaxSide;
    };
    if (job.indices.dtype != DType::uint8 || !fits(job.y) || !fits(job.x)) return;
    tops_.resize(rows_ * row_size_);
    lefts_.resize(rows_ * row_size_);
    const int64_t depth = job.pooled.depth();
    for (int64_t ox = 0; ox < job.x.outputs; ++ox) std::fill_n(&lefts_[ox * depth], depth, int(job.x.position(ox, 0)));
    for (int64_t row = 0; row < rows_; ++row) {
      std::fill_n(&tops_[row * row_size_], row_size_, int(row * job.y.stride));
      if (row > 0) std::copy_n(lefts_.data(), row_size_, &lefts_[row * row_size_]);
    }
  }

  int64_t row_size() const { return row_size_; }
  int64_t rows_at_once() const { return rows_; }
  int64_t start(int64_t plane, int64_t row) const { return (plane * job_.y.outputs + row) * row_size_; }

  // Returns whether every pixel is within the rows of its own window.
  bool decode(int64_t plane, Range rows, int* pixels) const {
    if (!tops_.empty() && decode_taps(plane, rows, pixels)) return true;
    if (!job_.compact() && decode_pixels(plane, rows, pixels)) return true;
    decode_any(plane, rows, pixels);
    return job_.compact();
  }

 private:
  bool decode_taps(int64_t plane, Range rows, int* pixels) const {
    const uint8_t* taps = job_.indices.as<const uint8_t>() + start(plane, rows.begin);
    const int *tops = tops_.data(), *lefts = lefts_.data();
    const auto height = unsigned(job_.y.inputs), width = unsigned(job_.x.inputs);
    const auto kernel_y = unsigned(job_.y.kernel), kernel_x = unsigned(job_.x.kernel);
    const auto step_y = unsigned(job_.y.dilation), step_x = unsigned(job_.x.dilation);
    const unsigned top = job_.y.position(rows.begin, 0), reciprocal = (1U << 16) / kernel_x + 1;
    const int64_t count = rows.size() * row_size_;
    unsigned bad = 0;
#pragma omp simd reduction(| : bad)
    for (int64_t i = 0; i < count; ++i) {
      const unsigned tap = taps[i], row = tap * reciprocal >> 16;
      const unsigned y = top + tops[i] + row * step_y, x = lefts[i] + (tap - row * kernel_x) * step_x;
      const bool real = (row < kernel_y) & (y < height) & (x < width);
      pixels[i] = real ? int(y * width + x) : -1;
      bad |= real ? 0 : tap ^ UINT8_MAX;
    }
    return bad == 0;
  }

  bool decode_pixels(int64_t plane, Range rows, int* pixels) const {
    const int64_t* indices = job_.indices.as<const int64_t>() + start(plane, rows.begin);
    const int64_t count = row_size_;
    int64_t stray = 0;
    for (int64_t row = rows.begin; row < rows.end; ++row, indices += count, pixels += count) {
      const Range reach = job_.y.reach({row, row + 1});
      const int64_t begin = reach.begin * job_.x.inputs, end = reach.end * job_.x.inputs;
#pragma omp simd reduction(| : stray)
      for (int64_t i = 0; i < count; ++i) {
        pixels[i] = int(indices[i]);
        stray |= (indices[i] >= begin) & (indices[i] < end) ? 0 : ~indices[i];
      }
    }
    return stray == 0;
  }

  void decode_any(int64_t plane, Range rows, int* pixels) const {
    const int64_t depth = job_.pooled.depth();
    dispatch_integer(job_.indices.dtype, [&]<class I>() {
      const I* indices = job_.indices.as<const I>() + start(plane, rows.begin);
      for (int64_t oy = rows.begin; oy < rows.end; ++oy) {
        for (int64_t ox = 0; ox < job_.x.outputs; ++ox) {
          for (int64_t c = 0; c < depth; ++c) {
            const int64_t stored = argmax_value(*indices++), pixel = job_.pixel_of(stored, oy, ox);
            require(pixel >= -1, "indices must name pixels of the ", job_.y.inputs, " x ",
                                       job_.x.inputs, " input, but output (", oy, ", ", ox, ") has ", stored);
            *pixels++ = int(pixel);
          }
        }
      }
    });
  }

  const MaxPooling& job_;
  int64_t row_size_, rows_;
  std::vector<int> tops_, lefts_;  // Where the window of each number of a chunk starts.
};

// Calls `body(plane, first number of the chunk, count, pixels)` on all the outputs.
template <class Body>
void for_each_chunk(const MaxPooling& job, const Decoder& decoder, Body&& body) {
  const int64_t chunks = ceil_div(job.y.outputs, decoder.rows_at_once());
  parallel_blocks(job.pooled.planes() * chunks, 2 * job.pooled.numel(), [&](Range block) {
    std::vector<int> pixels(decoder.rows_at_once() * decoder.row_size());
    for (int64_t i = block.begin; i < block.end; ++i) {
      const Range rows = block_of(job.y.outputs, decoder.rows_at_once(), i % chunks);
      decoder.decode(i / chunks, rows, pixels.data());
      body(i / chunks, decoder.start(i / chunks, rows.begin), rows.size() * decoder.row_size(), pixels.data());
    }
  });
}

// `planes` arrays each, `pitch` apart.
template <class T>
struct Scatter {
  const int* pixels;
  int64_t pixels_pitch;
  const T* grads;
  int64_t grads_pitch;
  T* sums;
  int64_t sums_pitch;
  Range owned;  // The pixels that `sums` holds.

  template <int Planes>
  INLINE void add(int64_t i, int64_t depth, int64_t c) const {
    unrolled<Planes>([&](auto p) INLINE_LAMBDA {
      const auto pixel = uint64_t(pixels[p * pixels_pitch + i] - owned.begin);
      if (pixel < uint64_t(owned.size())) [[likely]] sums[p * sums_pitch + pixel * depth + c] += grads[p * grads_pitch + i];
    });
  }
};

template <class T>
void scatter(const Scatter<T> chunk, int64_t planes, int64_t count, int64_t depth) {
  if (depth == 1) {
    return for_each_run<kPlanesAtOnce>(planes, [&](int64_t /*first*/, auto together) INLINE_LAMBDA {
      for (int64_t i = 0; i < count; ++i) chunk.template add<decltype(together)::value>(i, 1, 0);
    });
  }
  for (int64_t i = 0; i < count; i += depth) {
#pragma GCC unroll 4
    for (int64_t c = 0; c < depth; ++c) chunk.template add<1>(i + c, depth, c);
  }
}

template <class T>
class StripAdder {
 public:
  StripAdder(const MaxPooling& job, const Decoder& decoder) : job_(job), decoder_(decoder) {}

  // Returns whether all the indices stayed within the rows of their windows.
  bool run(Range planes, Range rows, Range outputs) {
    const int64_t depth = job_.input.depth(), plane_size = job_.input.pixels() * depth;
    const Range owned{rows.begin * job_.x.inputs, rows.end * job_.x.inputs};
    const int64_t size = owned.size() * depth, chunk_size = decoder_.rows_at_once() * decoder_.row_size();
    const Matrix target{job_.input + planes.begin * plane_size + owned.begin * depth, plane_size};
    const bool in_place = target.dtype == kRealDType<T>;
    const Matrix sums = in_place ? target : tile_of(sums_.get(planes.size() * size), size);
    for (int64_t p = 0; p < planes.size(); ++p) std::memset(sums.row(p).data, 0, size * sizeof(T));

    int* pixels = pixels_.get(planes.size() * chunk_size);
    bool local = true;
    for (int64_t first = outputs.begin; first < outputs.end; first += decoder_.rows_at_once()) {
      const Range chunk{first, lesser(first + decoder_.rows_at_once(), outputs.end)};
      const int64_t count = chunk.size() * decoder_.row_size();
      for (int64_t p = 0; p < planes.size(); ++p) local &= decoder_.decode(planes.begin + p, chunk, pixels + p * count);
      Matrix grads{job_.pooled + decoder_.start(planes.begin, first), decoder_.start(1, 0)};
      if (!in_place) {
        const Matrix widened = tile_of(grads_.get(planes.size() * chunk_size), count);
        copy_matrix<T>(std::exchange(grads, widened), widened, planes.size(), count);
      }
      scatter<T>({pixels, count, grads.as<T>(), grads.pitch, sums.as<T>(), sums.pitch, owned}, planes.size(), count, depth);
    }
    if (!in_place) copy_matrix<T>(sums, target, planes.size(), size);
    return local;
  }

 private:
  const MaxPooling& job_;
  const Decoder& decoder_;
  Scratch<T> sums_, grads_;
  Scratch<int> pixels_;
};

// Returns whether the result is complete, which it is not if an index left the rows of its window.
template <class T>
bool add_in_strips(const MaxPooling& job, const Decoder& decoder, int64_t strip) {
  const int64_t together = job.input.depth() == 1 ? kPlanesAtOnce : 1, strips = ceil_div(job.y.inputs, strip);
  std::atomic<bool> local = true;
  const int64_t groups = ceil_div(job.input.planes(), together);
  parallel_blocks(groups * strips, job.input.numel() + 4 * job.pooled.numel(), [&](Range block) {
    StripAdder<T> adder(job, decoder);
    for (int64_t i = block.begin; i < block.end; ++i) {
      const Range rows = block_of(job.y.inputs, strip, i % strips);
      Range outputs = job.y.windows_over(rows);
      // Every output is visited by some strip, if only to be checked.
      outputs.begin = rows.begin == 0 ? 0 : lesser(outputs.begin, job.y.windows_over({0, rows.begin}).end);
      if (rows.end == job.y.inputs) outputs.end = job.y.outputs;
      if (!adder.run(block_of(job.input.planes(), together, i / strips), rows, outputs)) local = false;
    }
  });
  return local || strips == 1;
}

}  // namespace

template <>
void MaxPoolBackward::run<kBackend>() const {
  const Decoder decoder(*this);
  if (check_first) for_each_chunk(*this, decoder, [](auto... /*unused*/) {});
  const int64_t overlap = y.dilation * (y.kernel - 1) + 1 - y.stride;
  int64_t strip = greater(ceil_div(kStripNumbers, x.inputs * input.depth()), 16 * lesser(overlap, y.inputs));
  strip = round_up(ceil_div(y.inputs, greater<int64_t>(1, y.inputs / strip)), y.stride);
  dispatch_real(input.dtype, [&]<class T>() {
    if (!add_in_strips<T>(*this, decoder, strip)) add_in_strips<T>(*this, decoder, y.inputs);
  });
}

template <>
void MaxPoolExpandIndices::run<kBackend>() const {
  for_each_chunk(*this, Decoder(*this), [&](int64_t /*plane*/, int64_t first, int64_t count, const int* pixels) {
    std::copy_n(pixels, count, pooled.as<int64_t>() + first);
  });
}

template <>
void MaxPoolSelect::run<kBackend>() const {
  const int64_t depth = input.depth();
  dispatch_floating(input.dtype, [&]<class S>() {
    for_each_chunk(*this, Decoder(*this), [&](int64_t plane, int64_t first, int64_t count, const int* pixels) {
      const S* from = input.as<const S>() + plane * input.pixels() * depth;
      for (int64_t i = 0; i < count; i += depth) {
        for (int64_t c = 0; c < depth; ++c) {
          pooled.as<S>()[first + i + c] = pixels[i + c] < 0 ? S(0) : from[pixels[i + c] * depth + c];
        }
      }
    });
  });
}

}  // namespace regionops
