// Moves rectangles between tensors and scratch memory. Dtypes and layouts end here: kernels compute on tiles
// of T, which is float or double.
#pragma once

#include "core/view.h"
#include "cpu/simd.h"

namespace regionops::inline CPU_CAPABILITY {

// Rows `pitch` elements apart. In tiles, integer elements are labels.
struct Matrix : Buffer {
  int64_t pitch = 0;
  Matrix row(int64_t index) const { return {*this + index * pitch, pitch}; }
};

template <class T>
Matrix tile_of(const T* data, int64_t pitch) {
  return {{const_cast<T*>(data), kRealDType<T>}, pitch};
}

// Calls `body.template operator()<S, D>()` with the floating types of two sides, one of which holds T.
template <class T, class Body>
void dispatch_pair(const Matrix& from, const Matrix& to, Body&& body) {
  if (to.dtype == kRealDType<T>) {
    dispatch_storage<T>(from.dtype, [&]<class S> { body.template operator()<S, T>(); });
  } else {
    dispatch_storage<T>(to.dtype, [&]<class D> { body.template operator()<T, D>(); });
  }
}

// `rows` and `columns` describe `from`. One of the two sides holds T.
template <class T>
void copy_matrix(Matrix from, Matrix to, int64_t rows, int64_t columns);
template <class T>
void transpose_matrix(Matrix from, Matrix to, int64_t rows, int64_t columns);

// Some channels of some consecutive pixels of image `n`.
struct Patch {
  int64_t n;
  Range channels, pixels;
};

inline Matrix matrix_of(const Image& image, const Patch& patch) {
  return {image + image.offset(patch.n, patch.channels.begin, patch.pixels.begin),
          image.channels_last ? image.channels : image.pixels()};
}

// The tile has a row for each pixel.
template <class T>
void read_patch(const Image& image, const Patch& patch, T* tile, int64_t pitch) {
  const int64_t pixels = patch.pixels.size(), channels = patch.channels.size();
  if (image.channels_last)
    return copy_matrix<T>(matrix_of(image, patch), tile_of(tile, pitch), pixels, channels);
  transpose_matrix<T>(matrix_of(image, patch), tile_of(tile, pitch), channels, pixels);
}

template <class T>
void write_patch(const Image& image, const Patch& patch, const T* tile, int64_t pitch) {
  const auto move = image.channels_last ? copy_matrix<T> : transpose_matrix<T>;
  move(tile_of(tile, pitch), matrix_of(image, patch), patch.pixels.size(), patch.channels.size());
}

// Calls `visit(start, bytes)` on each contiguous piece.
template <class Visit>
void for_each_piece(const Image& image, const Patch& patch, Visit&& visit) {
  if (patch.pixels.empty() || patch.channels.empty()) return;
  const Matrix matrix = matrix_of(image, patch);
  const int64_t rows = (image.channels_last ? patch.pixels : patch.channels).size();
  const int64_t columns = (image.channels_last ? patch.channels : patch.pixels).size();
  if (columns == matrix.pitch) return visit(matrix.as<char>(), rows * columns * size_of(image.dtype));
  for (int64_t row = 0; row < rows; ++row) visit(matrix.row(row).as<char>(), columns * size_of(image.dtype));
}

// Sets every byte, which gives zero for 0, and NaN or the label "none" for kAllBits.
inline constexpr int kAllBits = 0xFF;
void fill_patch(const Image& image, const Patch& patch, int byte);

}  // namespace regionops::inline CPU_CAPABILITY
