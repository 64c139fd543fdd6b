// Follows indices. They are decoded and checked in vectors; most additions are scattered, one number each.
//
// A task owns a strip of rows in a few planes and adds, in row order, the outputs whose windows reach it.
#include <atomic>
#include <tuple>
#include <vector>

#include "core/error.h"
#include "cpu/lanes.h"
#include "cpu/lookahead.h"
#include "cpu/parallel.h"
#include "cpu/scratch.h"
#include "cpu/tiles.h"
#include "ops/max_pool/kernels.h"

namespace regionops {
namespace {

constexpr int64_t kPlanesAtOnce = 4;  // Neighbours often share a winner; other planes hide the wait for it.
constexpr int64_t kStripNumbers = 8192, kChunkNumbers = 512, kStepNumbers = 128;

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
    for (int64_t ox = 0; ox < job.x.outputs; ++ox)
      std::fill_n(&lefts_[ox * depth], depth, int(job.x.position(ox, 0)));
    for (int64_t row = 0; row < rows_; ++row) {
      std::fill_n(&tops_[row * row_size_], row_size_, int(row * job.y.stride));
      if (row > 0) std::copy_n(lefts_.data(), row_size_, &lefts_[row * row_size_]);
    }
  }

  int64_t row_size() const { return row_size_; }
  int64_t rows_at_once() const { return rows_; }
  int64_t start(int64_t plane, int64_t row) const { return (plane * job_.y.outputs + row) * row_size_; }

  // Returns whether every pixel is within the rows that these windows reach.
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
    using Numbers = Native<unsigned, kLanes<float>>;
    const auto numbers = [](Vec<float> v) INLINE_LAMBDA { return std::bit_cast<Numbers>(v); };
    Numbers bad{};
    partition<float>(count, [&](auto group) INLINE_LAMBDA {
      const Numbers tap = numbers(group.get(taps, 0)), row = tap * reciprocal >> 16;
      const Numbers y = top + numbers(group.get(tops, 0)) + row * step_y;
      const Numbers x = numbers(group.get(lefts, 0)) + (tap - row * kernel_x) * step_x;
      const auto real = (row < kernel_y) & (y < height) & (x < width);
      group.put(pixels, 0, std::bit_cast<Vec<float>>(real ? y * width + x : ~Numbers{}));
      // Spare lanes have no window, and must not count.
      bad |= real ? Numbers{} : (tap ^ UINT8_MAX) & numbers(group.live());
    });
    unsigned any = 0;
    for (int lane = 0; lane < kLanes<float>; ++lane) any |= bad[lane];
    return any == 0;
  }

  bool decode_pixels(int64_t plane, Range rows, int* pixels) const {
    const int64_t* indices = job_.indices.as<const int64_t>() + start(plane, rows.begin);
    const int64_t count = rows.size() * row_size_;
    const Range reach = job_.y.reach(rows);
    const int64_t begin = reach.begin * job_.x.inputs, end = reach.end * job_.x.inputs;
    int64_t stray = 0;
    for (int64_t i = 0; i < count; ++i) {
      pixels[i] = int(indices[i]);
      stray |= ((indices[i] >= begin) & (indices[i] < end)) ? 0 : ~indices[i];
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
            require(pixel >= -1, "indices must name pixels of the ", job_.y.inputs, " x ", job_.x.inputs,
                    " input, but output (", oy, ", ", ox, ") has ", stored);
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
      body(i / chunks, decoder.start(i / chunks, rows.begin), rows.size() * decoder.row_size(),
           pixels.data());
    }
  });
}

// The outputs of one plane, and the sums of its pixels `owned`.
template <class T>
struct Scatter {
  const int* pixels;
  const T* grads;
  T* sums;
};

template <int Planes, class T>
[[gnu::noinline]] void scatter_planes(const Scatter<T>* from, Range span, Range owned) {
  std::array<Scatter<T>, Planes> planes;
  unrolled<Planes>([&](auto p) INLINE_LAMBDA { planes[p] = from[p]; });
  const auto first = unsigned(owned.begin), count = unsigned(owned.size());
  for (int64_t i = span.begin; i < span.end; ++i) {
    unrolled<Planes>([&](auto p) INLINE_LAMBDA {
      const unsigned pixel = planes[p].pixels[i] - first;
      if (pixel < count) [[likely]]
        planes[p].sums[pixel] += planes[p].grads[i];
    });
  }
}

template <class T>
[[gnu::noinline]] void scatter_pixel(const Scatter<T> plane, int64_t at, int64_t depth, Range owned) {
  const auto first = unsigned(owned.begin), count = unsigned(owned.size());
#pragma GCC unroll 4
  for (int64_t c = 0; c < depth; ++c) {
    const unsigned pixel = plane.pixels[at + c] - first;
    if (pixel < count) [[likely]]
      plane.sums[pixel * depth + c] += plane.grads[at + c];
  }
}

template <class T>
void scatter(const Scatter<T>* planes, int64_t plane_count, int64_t count, int64_t depth, Range owned,
             Lookaheads& ahead) {
  const int64_t step = round_up(kStepNumbers / plane_count, depth);
  for (int64_t first = 0; first < count; first += step) {
    ahead.step();
    const Range span{first, lesser(first + step, count)};
    if (depth > 1) {
      for (int64_t i = span.begin; i < span.end; i += depth) scatter_pixel(planes[0], i, depth, owned);
    } else {
      for_each_run<kPlanesAtOnce>(plane_count, [&](int64_t /*first*/, auto together) INLINE_LAMBDA {
        scatter_planes<decltype(together)::value>(planes, span, owned);
      });
    }
  }
}

template <class T>
bool has_small_deep_windows(const MaxPooling& job) {
  return job.input.depth() >= kLanes<T> && job.y.kernel * job.x.kernel <= kLanes<T> + 1;
}

// With the channels in the lanes, each pixel of a window takes the lanes that name it. Taps cannot name any
// other.
template <class T>
[[gnu::noinline]] void add_windows(const MaxPooling job, Scatter<T> plane, Range outputs, Range rows,
                                   Lookaheads& ahead) {
  const int64_t depth = job.input.depth();
  int64_t since_step = 0;
  for (int64_t oy = outputs.begin; oy < outputs.end; ++oy) {
    for (int64_t ox = 0; ox < job.x.outputs; ++ox, plane.pixels += depth, plane.grads += depth) {
      since_step += depth;
      if (since_step >= kStepNumbers) ahead.step(), since_step = 0;
      const Range down = job.y.taps(oy), across = job.x.taps(ox);
      partition<T, 4>(depth, [&](auto group) INLINE_LAMBDA {
        Values<decltype(group)> named, grads;
        each(group, [&](auto u) INLINE_LAMBDA {
          named[u] = group.get(plane.pixels, u), grads[u] = group.get(plane.grads, u);
        });
        for (int64_t i = down.begin; i < down.end; ++i) {
          const int64_t y = job.y.position(oy, i);
          for (int64_t j = across.begin; j < across.end && rows.holds(y); ++j) {
            const int64_t pixel = y * job.x.inputs + job.x.position(ox, j);
            T* sums = plane.sums + (pixel - rows.begin * job.x.inputs) * depth;
            each(group, [&](auto u) INLINE_LAMBDA {
              const Vec<T> sum = group.get(sums, u);
              group.put(sums, u, choose(native_labels(named[u]) == Label<T>(pixel), sum + grads[u], sum));
            });
          }
        }
      });
    }
  }
}

template <class T>
class StripAdder {
 public:
  StripAdder(const MaxPooling& job, const Decoder& decoder) : job_(job), decoder_(decoder) {}

  // Fetches what a later call will need, during the next.
  void expect(Range planes, Range rows, Range outputs) {
    const auto push = [&](Lookahead& ahead, const Image& image, Range part) {
      const int64_t row = image.width * image.depth();
      return ahead.push({image + (planes.begin * image.height + part.begin) * row, image.height * row},
                        planes.size(), part.size() * row);
    };
    const int64_t steps = planes.size() * outputs.size() * decoder_.row_size() / kStepNumbers;
    ahead_.input.clear();
    ahead_.output.clear();
    ahead_.input.set_pace(
        push(ahead_.input, job_.indices, outputs) + push(ahead_.input, job_.pooled, outputs), steps);
    ahead_.output.set_pace(push(ahead_.output, job_.input, rows), steps);
  }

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
      for (int64_t p = 0; p < planes.size(); ++p)
        local &= decoder_.decode(planes.begin + p, chunk, pixels + p * count);
      Matrix grads{job_.pooled + decoder_.start(planes.begin, first), decoder_.start(1, 0)};
      if (!in_place) {
        const Matrix widened = tile_of(grads_.get(planes.size() * chunk_size), count);
        copy_matrix<T>(std::exchange(grads, widened), widened, planes.size(), count);
      }
      std::array<Scatter<T>, kPlanesAtOnce> each_plane{};
      for (int64_t p = 0; p < planes.size(); ++p)
        each_plane[p] = {pixels + p * count, grads.row(p).as<T>(), sums.row(p).as<T>()};
      if (has_small_deep_windows<T>(job_) && job_.compact()) {
        add_windows(job_, each_plane[0], chunk, rows, ahead_);
      } else {
        scatter(each_plane.data(), planes.size(), count, depth, owned, ahead_);
      }
    }
    if (!in_place) copy_matrix<T>(sums, target, planes.size(), size);
    return local;
  }

 private:
  const MaxPooling& job_;
  const Decoder& decoder_;
  Scratch<T> sums_, grads_;
  Scratch<int> pixels_;
  Lookaheads ahead_;
};

// Returns whether the result is complete, which it is not if an index left the rows of its window.
template <class T>
bool add_in_strips(const MaxPooling& job, const Decoder& decoder, int64_t strip) {
  const int64_t together = job.input.depth() == 1 && (job.x.stride == 1 || job.input.pixels() < kChunkNumbers)
                               ? kPlanesAtOnce
                               : 1,
                strips = ceil_div(job.y.inputs, strip);
  std::atomic<bool> local = true;
  const int64_t groups = ceil_div(job.input.planes(), together);
  parallel_blocks(groups * strips, job.input.numel() + 4 * job.pooled.numel(), [&](Range block) {
    StripAdder<T> adder(job, decoder);
    const auto part = [&](int64_t i) {
      const Range rows = block_of(job.y.inputs, strip, i % strips);
      Range outputs = job.y.windows_over(rows);
      // Every output is visited by some strip, if only to be checked.
      outputs.begin = rows.begin == 0 ? 0 : lesser(outputs.begin, job.y.windows_over({0, rows.begin}).end);
      if (rows.end == job.y.inputs) outputs.end = job.y.outputs;
      if (!job.compact()) {  // Pixel numbers are checked against the rows that their whole chunk reaches.
        const int64_t chunk = decoder.rows_at_once();
        outputs = {outputs.begin / chunk * chunk, lesser(round_up(outputs.end, chunk), job.y.outputs)};
      }
      return std::tuple(&adder, block_of(job.input.planes(), together, i / strips), rows, outputs);
    };
    for (int64_t i = block.begin; i < block.end; ++i) {
      if (i + 1 < block.end && Lookahead::pays_for(job.input))
        std::apply(&StripAdder<T>::expect, part(i + 1));
      if (!std::apply(&StripAdder<T>::run, part(i))) local = false;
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
  for_each_chunk(*this, Decoder(*this),
                 [&](int64_t /*plane*/, int64_t first, int64_t count, const int* pixels) {
                   std::copy_n(pixels, count, pooled.as<int64_t>() + first);
                 });
}

template <>
void MaxPoolSelect::run<kBackend>() const {
  const int64_t depth = input.depth();
  dispatch_floating(input.dtype, [&]<class S>() {
    for_each_chunk(
        *this, Decoder(*this), [&](int64_t plane, int64_t first, int64_t count, const int* pixels) {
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
