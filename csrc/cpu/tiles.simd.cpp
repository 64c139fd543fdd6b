#include "cpu/tiles.h"

#include "cpu/lanes.h"
#include "cpu/lookahead.h"

namespace regionops::inline CPU_CAPABILITY {
namespace {

// Rows this far apart are planes of a tensor. The hardware does not follow that many streams of stores.
constexpr int64_t kFarPitch = 1000, kLead = 80;

template <class T, class Body>
void dispatch_pointers(Matrix from, Matrix to, Body&& body) {
  const auto dispatch = [](DType dtype, auto&& on_type) {
    is_floating(dtype) ? dispatch_storage<T>(dtype, on_type) : dispatch_integer(dtype, on_type);
  };
  if (to.dtype == kRealDType<T>) {
    dispatch(from.dtype, [&]<class S> { body(from.as<const S>(), to.as<T>()); });
  } else {
    dispatch(to.dtype, [&]<class D> { body(from.as<const T>(), to.as<D>()); });
  }
}

template <class T, class S, class D>
void copy_rows(const S* from, int64_t from_pitch, D* to, int64_t to_pitch, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row, from += from_pitch, to += to_pitch) {
    partition<T>(columns, [&](auto group) INLINE_LAMBDA { group.put(to, 0, group.get(from, 0)); });
  }
}

template <class T, class S, class D>
INLINE void transpose_whole(const S* from, int64_t from_pitch, D* to, int64_t to_pitch) {
  Square<T> square;
  unrolled<kLanes<T>>([&](auto i) INLINE_LAMBDA { square[i] = load<T>(from + i * from_pitch); });
  transpose_square<T>(square);
  if (to_pitch > kFarPitch)
    unrolled<kLanes<T>>([&](auto i) INLINE_LAMBDA { fetch_ahead<kLead>(to, i * to_pitch); });
  unrolled<kLanes<T>>([&](auto i) INLINE_LAMBDA { store(to + i * to_pitch, square[i]); });
}

// One lane of `load` and `store`.
template <class T, class D, class S>
INLINE D converted(S value) {
  if constexpr (std::is_integral_v<S>) {
    return label<T>(value);
  } else if constexpr (std::is_integral_v<D>) {
    return static_cast<D>(native_labels(value));
  } else {
    return static_cast<D>(static_cast<T>(value));
  }
}

template <class T, class S, class D>
[[gnu::noinline]] void transpose_part(const S* from, int64_t from_pitch, D* to, int64_t to_pitch,
                                      int64_t rows, int64_t columns) {
  constexpr int64_t kFewElements = kBackend == Backend::avx512 ? 24 : 32;
  if (rows * columns <= kFewElements) {
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = 0; row < rows; ++row)
        to[column * to_pitch + row] = converted<T, D>(from[row * from_pitch + column]);
    }
    return;
  }
  Square<T> square;
  unrolled<kLanes<T>>([&](auto i) INLINE_LAMBDA {
    if (i < rows) square[i] = load<T>(from + i * from_pitch, columns);
  });
  transpose_square<T>(square);
  unrolled<kLanes<T>>([&](auto i) INLINE_LAMBDA {
    if (i < columns) store(to + i * to_pitch, square[i], rows);
  });
}

// A ragged edge is covered by a whole square that overlaps its neighbour, where there is room for one.
template <class T, class S, class D>
void transpose_rows(const S* from, int64_t from_pitch, D* to, int64_t to_pitch, int64_t rows,
                    int64_t columns) {
  constexpr int64_t kWidth = kLanes<T>;
  const int64_t tall = lesser(rows, kWidth), wide = lesser(columns, kWidth);
  for (int64_t next_row = 0; next_row < rows; next_row += kWidth) {
    const int64_t row = lesser(next_row, rows - tall);
    for (int64_t next_column = 0; next_column < columns; next_column += kWidth) {
      const int64_t column = lesser(next_column, columns - wide);
      const S* source = from + row * from_pitch + column;
      D* target = to + column * to_pitch + row;
      if (tall == kWidth && wide == kWidth) {
        transpose_whole<T>(source, from_pitch, target, to_pitch);
      } else {
        transpose_part<T>(source, from_pitch, target, to_pitch, tall, wide);
      }
    }
  }
}

}  // namespace

template <class T>
void copy_matrix(Matrix from, Matrix to, int64_t rows, int64_t columns) {
  if (from.pitch == columns && to.pitch == columns) columns *= std::exchange(rows, 1);
  dispatch_pointers<T>(from, to, [&](auto* source, auto* target) {
    copy_rows<T>(source, from.pitch, target, to.pitch, rows, columns);
  });
}

template <class T>
void transpose_matrix(Matrix from, Matrix to, int64_t rows, int64_t columns) {
  if ((rows == 1 && to.pitch == 1) || (columns == 1 && from.pitch == 1)) {
    return copy_matrix<T>(from, to, 1, rows * columns);
  }
  dispatch_pointers<T>(from, to, [&](auto* source, auto* target) {
    transpose_rows<T>(source, from.pitch, target, to.pitch, rows, columns);
  });
}

template void copy_matrix<float>(Matrix, Matrix, int64_t, int64_t);
template void copy_matrix<double>(Matrix, Matrix, int64_t, int64_t);
template void transpose_matrix<float>(Matrix, Matrix, int64_t, int64_t);
template void transpose_matrix<double>(Matrix, Matrix, int64_t, int64_t);

void fill_patch(const Image& image, const Patch& patch, int byte) {
  for_each_piece(image, patch, [&](char* start, int64_t bytes) { std::memset(start, byte, bytes); });
}

}  // namespace regionops::inline CPU_CAPABILITY
