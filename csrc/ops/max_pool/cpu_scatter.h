// Adds gradients to the pixels that decoded indices name. Most additions are scattered, one number each.
#pragma once

#include "cpu/lanes.h"
#include "cpu/lookahead.h"
#include "ops/max_pool/kernels.h"

namespace regionops::inline CPU_CAPABILITY {

inline constexpr int64_t kPlanesAtOnce =
    4;  // Neighbours often share a winner; other planes hide the wait for it.
inline constexpr int64_t kStepNumbers = 128;  // For each step of the Lookaheads.

// Where windows do not overlap, a half type needs no sums: its bits are put in place.
using HalfBits = uint16_t;

// Returns bits that are not zero if that went wrong, as the place was taken.
template <class T>
INLINE unsigned add_to(T& sum, T grad) {
  if constexpr (std::is_same_v<T, HalfBits>) return std::exchange(sum, grad);
  sum += grad;
  return 0;
}

// The outputs of one plane, and the sums of its pixels `owned`.
template <class T>
struct Scatter {
  const int* pixels;
  const T* grads;
  T* sums;
};

// Either planes, or the channels of shallow pixels.
template <int Count, int Depth, class T>
[[gnu::noinline]] unsigned scatter_together(const Scatter<T>* from, Range span, Range owned) {
  std::array<Scatter<T>, Count> planes;
  unrolled<Count>([&](auto p) INLINE_LAMBDA { planes[p] = from[p]; });
  const auto first = unsigned(owned.begin), count = unsigned(owned.size());
  unsigned taken = 0;
  for (int64_t i = span.begin; i < span.end; i += Depth) {
    unrolled<Count * Depth>([&](auto n) INLINE_LAMBDA {
      const auto& [pixels, grads, sums] = planes[n / Depth];
      const unsigned pixel = pixels[i + n % Depth] - first;
      if (pixel < count) [[likely]]
        taken |= add_to(sums[int64_t{pixel} * Depth + n % Depth], grads[i + n % Depth]);
    });
  }
  return taken;
}

template <class T>
[[gnu::noinline]] unsigned scatter_pixel(const Scatter<T> plane, int64_t at, int64_t depth, Range owned) {
  const auto first = unsigned(owned.begin), count = unsigned(owned.size());
  unsigned taken = 0;
#pragma GCC unroll 4
  for (int64_t c = 0; c < depth; ++c) {
    const unsigned pixel = plane.pixels[at + c] - first;
    if (pixel < count) [[likely]]
      taken |= add_to(plane.sums[pixel * depth + c], plane.grads[at + c]);
  }
  return taken;
}

template <class T>
unsigned scatter(const Scatter<T>* planes, int64_t plane_count, int64_t count, int64_t depth, Range owned,
                 Lookaheads& ahead) {
  const int64_t step = round_up(kStepNumbers / plane_count, depth);
  unsigned taken = 0;
  for (int64_t first = 0; first < count; first += step) {
    ahead.step();
    const Range span{first, lesser(first + step, count)};
    if (depth > kPlanesAtOnce) {
      for (int64_t i = span.begin; i < span.end; i += depth)
        taken |= scatter_pixel(planes[0], i, depth, owned);
      continue;
    }
    for_each_run<kPlanesAtOnce>(plane_count * depth, [&](int64_t /*first*/, auto together) INLINE_LAMBDA {
      constexpr int kCount = decltype(together)::value;
      taken |= depth == 1 ? scatter_together<kCount, 1>(planes, span, owned)
                          : scatter_together<1, kCount>(planes, span, owned);
    });
  }
  return taken;
}

template <class T>
bool has_small_deep_windows(const MaxPooling& job) {
  return job.compact() && job.input.depth() >= kLanes<T> && job.y.kernel * job.x.kernel <= kLanes<T> + 1;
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

}  // namespace regionops::inline CPU_CAPABILITY
