// What host and device code both build on.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HOST_DEVICE [[gnu::always_inline]] inline
#endif

// Before a loop that nvcc would unroll at the cost of many registers.
#ifdef __CUDA_ARCH__
#define DEVICE_KEEP_LOOP _Pragma("unroll 1")
#else
#define DEVICE_KEEP_LOOP
#endif

namespace regionops {

// By value, unlike std::min and std::max, so that loops over them vectorise. A NaN in `b` gives `a`.
template <class T>
HOST_DEVICE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
HOST_DEVICE constexpr T greater(T a, T b) {
  return b > a ? b : a;
}

// NaN gives `low`.
template <class T>
HOST_DEVICE constexpr T clamped(T value, T low, T high) {
  return lesser(high, greater(low, value));
}

// Both round properly for a negative `a`, and need b > 0.
HOST_DEVICE constexpr int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }
HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b > 0 ? 1 : 0); }

HOST_DEVICE constexpr int64_t round_up(int64_t a, int64_t multiple) {
  return ceil_div(a, multiple) * multiple;
}

// The integers from `begin` up to, but not including, `end`.
struct Range {
  int64_t begin = 0, end = 0;

  HOST_DEVICE constexpr int64_t size() const { return end - begin; }
  HOST_DEVICE constexpr bool empty() const { return end <= begin; }
  HOST_DEVICE constexpr bool holds(int64_t i) const { return i >= begin && i < end; }
  HOST_DEVICE constexpr bool meets(Range other) const {
    return greater(begin, other.begin) < lesser(end, other.end);
  }
  HOST_DEVICE constexpr Range hull(Range other) const {
    if (empty()) return other;
    return other.empty() ? *this : Range{lesser(begin, other.begin), greater(end, other.end)};
  }
};

// Block number `index` of [0, total), cut into blocks of `size`.
HOST_DEVICE constexpr Range block_of(int64_t total, int64_t size, int64_t index) {
  return {index * size, lesser(total, (index + 1) * size)};
}

// The first i in `among` for which `before(i)` is false. It must be true up to there.
template <class Before>
HOST_DEVICE int64_t partition_point(Range among, Before&& before) {
  while (!among.empty()) {
    const int64_t middle = among.begin + among.size() / 2;
    among = before(middle) ? Range{middle + 1, among.end} : Range{among.begin, middle};
  }
  return among.begin;
}

}  // namespace regionops
