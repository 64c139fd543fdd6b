#pragma once

#include "cpu/tiles.h"

namespace regionops::inline CPU_CAPABILITY {

// For a loop that walks memory in order. The address need not exist.
template <int64_t Lead, class S>
INLINE void fetch_ahead(const S* array, int64_t index) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(array) + (index + Lead) * sizeof(S);
  __builtin_prefetch(std::bit_cast<const void*>(address));
}

// Fetches rectangles that will be needed soon, a few cache lines at each step of a loop that computes.
// Otherwise memory idles while a tile is computed, and the core idles while the next is moved.
class Lookahead {
 public:
  // Smaller tensors are likely to be in cache already.
  static bool pays_for(const Image& image) { return image.numel() * size_of(image.dtype) > (10 << 20); }

  static bool pays_for(const Image& from, const Image& to) {
    return (from.numel() + to.numel()) * size_of(from.dtype) > (12 << 20);
  }

  // Drops what is left, which would come too late. What is pushed from now on comes in that many steps.
  void restart(int64_t steps) { begin_ = end_, steps_ = greater<int64_t>(steps, 1), bytes_ = 0; }

  // The same for a queue that is fed as it goes, with that many bytes in all.
  void restart(int64_t steps, int64_t bytes) {
    restart(steps);
    pace_ = bytes / std::exchange(steps_, 0) + kLine;
  }

  void push(const Matrix& matrix, int64_t rows, int64_t columns) {
    if (rows <= 0 || columns <= 0) return;
    if (columns == matrix.pitch) columns *= std::exchange(rows, 1);
    if (end_ - begin_ == kCapacity) ++begin_;
    const int64_t size = size_of(matrix.dtype), skew = reinterpret_cast<intptr_t>(matrix.data) % kLine;
    const char* start = matrix.as<const char>();
    queue_[end_++ % kCapacity] = {start, start, columns * size + skew, matrix.pitch * size, rows};
    if (steps_ > 0) pace_ = (bytes_ += rows * round_up(columns * size + skew, kLine)) / steps_ + kLine;
  }

  void push(const Image& image, const Patch& patch) {
    const Range rows = image.channels_last ? patch.pixels : patch.channels;
    push(matrix_of(image, patch), rows.size(), (image.channels_last ? patch.channels : patch.pixels).size());
  }

  bool idle() const { return begin_ == end_; }

  INLINE void step() {
    for (int64_t left = pace_; left > 0 && begin_ != end_;) {
      Rectangle& front = queue_[begin_ % kCapacity];
      const char *next = front.next, *row_end = front.row + front.bytes, *end = lesser(next + left, row_end);
      left -= end - next;
      for (; next < end; next += kLine) __builtin_prefetch(next, 0, 2);
      if (next >= row_end) {
        next = front.row += front.pitch;
        if (--front.rows == 0) ++begin_;
      }
      front.next = next;
    }
  }

 private:
  static constexpr int64_t kLine = 64;
  static constexpr unsigned kCapacity = 16;

  struct Rectangle {
    const char *row, *next;
    int64_t bytes, pitch, rows;
  };

  std::array<Rectangle, kCapacity> queue_;
  unsigned begin_ = 0, end_ = 0;
  int64_t pace_ = 0, steps_ = 0, bytes_ = 0;
};

// One for the source and one for the result.
struct Lookaheads {
  Lookahead input, output;
  bool idle() const { return input.idle() && output.idle(); }
  INLINE void step() { input.step(), output.step(); }
};

}  // namespace regionops::inline CPU_CAPABILITY
