// A large result leaves the caches before anything reads it. Writing around them saves fetching it first.
//
// That takes whole cache lines, so a part of the result is put together in scratch memory and then sent.
#pragma once

#include "cpu/scratch.h"
#include "cpu/tiles.h"

namespace regionops::inline CPU_CAPABILITY {

// The elements of a run that fill cache lines.
template <class D>
INLINE Range whole_lines(const D* first, int64_t length) {
  constexpr uint64_t kLine = 64 / sizeof(D);
  const auto head = lesser<int64_t>(length, -(reinterpret_cast<uintptr_t>(first) / sizeof(D)) % kLine);
  return {head, length - int64_t((length - head) % kLine)};
}

void stream_bytes(void* to, const void* from, int64_t bytes);

// For a part of a result that is done, or that little will be added to. Streams if the result is large.
void zero_for_good(const Image& result, const Patch& patch);

class Streamer {
 public:
  static bool pays_for(int64_t result_bytes) { return kCanStream && result_bytes >= (32 << 20); }

  static bool fits(int64_t bytes) { return bytes <= (256 << 10); }

  // Whether it does for patches like this one.
  static bool pays_for(const Image& result, int64_t channels, int64_t pixels);

  // Calls `write(Matrix)`, which must overwrite these rows of `target`, on a matrix that stands for it.
  template <class Write>
  INLINE void write(bool streams, Matrix target, int64_t rows, int64_t columns, Write&& write) {
    write(streams ? open(target, rows, columns) : target);
    if (streams) send();
  }

  // The same with `write(Image, Patch)`.
  template <class Write>
  void write(bool streams, const Image& result, const Patch& patch, Write&& write) {
    const int64_t channels = patch.channels.size(), pixels = patch.pixels.size();
    if (!streams || !fits(channels * pixels * size_of(result.dtype))) return write(result, patch);
    const Matrix staged = result.channels_last ? open(matrix_of(result, patch), pixels, channels)
                                               : open(matrix_of(result, patch), channels, pixels);
    write(Image{staged, 1, channels, 1, pixels, result.channels_last}, Patch{0, {0, channels}, {0, pixels}});
    send();
  }

  template <class T>
  void write_patch(bool streams, const Image& result, const Patch& patch, const T* tile, int64_t pitch) {
    write(streams, result, patch,
          [&](const Image& to, const Patch& at) { regionops::write_patch(to, at, tile, pitch); });
  }

 private:
  // Returns a dense matrix that stands for `target` until `send`.
  Matrix open(Matrix target, int64_t rows, int64_t columns);
  void send() const;

  Scratch<char> memory_;
  const char* staged_ = nullptr;
  char* target_ = nullptr;
  int64_t rows_ = 0, bytes_ = 0, pitch_ = 0;
};

}  // namespace regionops::inline CPU_CAPABILITY
