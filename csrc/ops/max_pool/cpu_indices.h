// Stored indices, decoded and checked in vectors.
#pragma once

#include <vector>

#include "core/error.h"
#include "cpu/lanes.h"
#include "cpu/parallel.h"
#include "cpu/repeat.h"
#include "ops/max_pool/kernels.h"

namespace regionops::inline CPU_CAPABILITY {

inline constexpr int64_t kChunkNumbers = 512;

// Turns the indices of a few rows of outputs into pixels, or -1.
class Decoder {
 public:
  // With `planes`, a chunk is that many whole planes, and rows run on through them.
  explicit Decoder(const MaxPooling& job, int64_t planes = 0)
      : job_(job),
        row_size_(job.x.outputs * job.pooled.depth()),
        rows_(planes > 0 ? planes * job.y.outputs : rows_in_chunk(job)) {
    const auto fits = [](const PoolAxis& axis) {
      return axis.dilation * axis.kernel + axis.inputs + axis.stride < kMaxSide;
    };
    if (job.indices.dtype != DType::uint8 || !fits(job.y) || !fits(job.x)) return;
    tops_.resize(rows_ * row_size_);
    lefts_.resize(rows_ * row_size_);
    const int64_t depth = job.pooled.depth();
    for (int64_t ox = 0; ox < job.x.outputs; ++ox)
      std::fill_n(&lefts_[ox * depth], depth, int(job.x.position(ox, 0)));
    const int64_t distinct = lesser(rows_, job.y.outputs);
    for (int64_t row = 0; row < distinct; ++row)
      std::fill_n(&tops_[row * row_size_], row_size_, int(row * job.y.stride));
    repeat<int>(tops_, distinct * row_size_);
    repeat<int>(lefts_, row_size_);
  }

  static int64_t rows_in_chunk(const MaxPooling& job) {
    return clamped<int64_t>(kChunkNumbers / (job.x.outputs * job.pooled.depth()), 1, job.y.outputs);
  }

  int64_t row_size() const { return row_size_; }
  int64_t rows_at_once() const { return rows_; }
  int64_t start(int64_t plane, int64_t row) const { return (plane * job_.y.outputs + row) * row_size_; }

  // Returns whether every index names a pixel within the rows that these windows reach.
  // Pixels are counted from `first`.
  bool decode(int64_t plane, Range rows, int* pixels, int first = 0) const {
    if (!tops_.empty() && decode_taps(plane, rows, pixels, first)) return true;
    if (!job_.compact() && decode_pixels(plane, rows, pixels, first)) return true;
    decode_any(plane, rows, pixels, first);
    return false;
  }

 private:
  bool decode_taps(int64_t plane, Range rows, int* pixels, int first) const {
    const uint8_t* taps = job_.indices.as<const uint8_t>() + start(plane, rows.begin);
    const int *tops = tops_.data(), *lefts = lefts_.data();
    const auto height = unsigned(job_.y.inputs), width = unsigned(job_.x.inputs);
    const auto kernel_y = unsigned(job_.y.kernel), kernel_x = unsigned(job_.x.kernel);
    const auto step_y = unsigned(job_.y.dilation), step_x = unsigned(job_.x.dilation);
    const unsigned top = job_.y.position(rows.begin, 0), reciprocal = (1U << 16) / kernel_x + 1;
    const int64_t count = rows.size() * row_size_;
    using Numbers = Native<unsigned, kLanes<float>>;
    const auto numbers = [](Vec<float> v) INLINE_LAMBDA { return std::bit_cast<Numbers>(v); };
    Numbers last_row{}, last_y{}, last_x{};
    partition<float>(count, [&](auto group) INLINE_LAMBDA {
      const Numbers tap = numbers(group.get(taps, 0)), row = tap * reciprocal >> 16;
      const Numbers y = (top + numbers(group.get(tops, 0)) + row * step_y) & numbers(group.live());
      const Numbers x = numbers(group.get(lefts, 0)) + (tap - row * kernel_x) * step_x;
      group.put(pixels, 0, std::bit_cast<Vec<float>>(y * width + x - unsigned(first)));
      last_row = row > last_row ? row : last_row;
      last_y = y > last_y ? y : last_y;
      last_x = x > last_x ? x : last_x;
    });
    const auto bad = (last_row >= kernel_y) | (last_y >= height) | (last_x >= width);
    int any = 0;
    for (int lane = 0; lane < kLanes<float>; ++lane) any |= bad[lane];
    return any == 0;
  }

  bool decode_pixels(int64_t plane, Range rows, int* pixels, int first) const {
    const uint64_t* indices = job_.indices.as<const uint64_t>() + start(plane, rows.begin);
    const int64_t count = rows.size() * row_size_;
    const Range reach = job_.y.reach(rows);
    const int64_t begin = reach.begin * job_.x.inputs, end = reach.end * job_.x.inputs;
    uint64_t stray = 0;
    for (int64_t i = 0; i < count; ++i) {
      pixels[i] = int(indices[i] - first);
      stray |= (indices[i] - begin) | (end - 1 - indices[i]);
    }
    return int64_t(stray) >= 0;
  }

  void decode_any(int64_t plane, Range rows, int* pixels, int first) const {
    const int64_t depth = job_.pooled.depth();
    dispatch_integer(job_.indices.dtype, [&]<class I> {
      const I* indices = job_.indices.as<const I>() + start(plane, rows.begin);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const int64_t oy = row % job_.y.outputs;
        for (int64_t ox = 0; ox < job_.x.outputs; ++ox) {
          for (int64_t c = 0; c < depth; ++c) {
            const int64_t stored = argmax_value(*indices++), pixel = job_.pixel_of(stored, oy, ox);
            require(pixel >= -1, "indices must name pixels of the ", job_.y.inputs, " x ", job_.x.inputs,
                    " input, but output (", oy, ", ", ox, ") has ", stored);
            *pixels++ = int(pixel - first);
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

}  // namespace regionops::inline CPU_CAPABILITY
