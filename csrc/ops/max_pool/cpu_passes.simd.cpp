#include "ops/max_pool/cpu_passes.h"

#include <limits>

#include "cpu/lanes.h"

namespace regionops::inline CPU_CAPABILITY {
namespace {

constexpr int64_t kNoTap = INT32_MIN;  // Stays negative when the other axis adds its part.
constexpr int kVectors = 4;

enum class Labels : uint8_t { none, start, finish };

// The taps of one window that fall on real pixels.
struct Walk {
  int64_t count, at, step, number, number_step;

  INLINE Walk(const Pass& pass, int64_t o, int64_t pitch) {
    const Range taps = pass.axis.taps(o);
    const int64_t pixel = pass.axis.position(o, taps.begin);
    count = taps.size();
    at = (pixel - pass.first) * pitch;
    step = pass.axis.dilation * pitch;
    number = (pass.number_taps ? taps.begin : pixel) * pass.label_step;
    number_step = (pass.number_taps ? 1 : pass.axis.dilation) * pass.label_step;
  }
};

template <Labels Mode, class T, class S, class D, class I, class Group>
INLINE void reduce_window(const Walk walk, const S* from, const T* from_labels, D* to, I* to_labels,
                          Group group) {
  Values<Group> best, winner;
  const auto label_at = [&](int64_t at, int64_t number, int u) INLINE_LAMBDA {
    if constexpr (Mode != Labels::finish) return Vec<T>(label<T>(number));
    return std::bit_cast<Vec<T>>(native_labels(group.get(from_labels + at, u)) + Label<T>(number));
  };
  const bool any = walk.count > 0;
  each(group, [&](auto u) INLINE_LAMBDA {
    best[u] = any ? group.get(from + walk.at, u) : Vec<T>(-std::numeric_limits<T>::infinity());
    if constexpr (Mode != Labels::none)
      winner[u] = any ? label_at(walk.at, walk.number, u) : Vec<T>(label<T>(kNoTap));
  });
  int64_t at = walk.at, number = walk.number;
  for (int64_t left = walk.count - 1; left > 0; --left) {
    at += walk.step, number += walk.number_step;
    each(group, [&](auto u) INLINE_LAMBDA {
      const Vec<T> value = group.get(from + at, u);
      if constexpr (Mode == Labels::none) {
        best[u] = larger(value, best[u]);
      } else {
        offer(value, label_at(at, number, u), best[u], winner[u]);
      }
    });
  }
  each(group, [&](auto u) INLINE_LAMBDA {
    group.put(to, u, best[u]);
    if constexpr (Mode == Labels::finish)
      winner[u] = choose(native_labels(winner[u]) < 0, Vec<T>(label<T>(-1)), winner[u]);
    if constexpr (Mode != Labels::none) group.put(to_labels, u, winner[u]);
  });
}

template <Labels Mode, class T, class S, class D, class I = T>
void reduce_across(const Pass pass, int64_t length, const Candidates from, const Candidates to) {
  // At stride 1, whole windows whose rows follow one another in memory are a single long row.
  const bool joined = pass.axis.stride == 1 && from.values.pitch == length && to.values.pitch == length &&
                      (Mode == Labels::none || (pass.number_taps && to.labels.pitch == length));
  const int64_t whole_end =
      lesser(pass.outputs.end, pass.axis.inputs - pass.axis.position(0, pass.axis.kernel - 1));
  for (int64_t o = pass.outputs.begin, count = 1; o < pass.outputs.end; o += count) {
    const Walk walk(pass, o, from.values.pitch);
    count = joined && walk.count == pass.axis.kernel ? whole_end - o : 1;
    for (int64_t i = 0; i < count && pass.ahead != nullptr; ++i) pass.ahead->step();
    D* values = to.values.as<D>() + (o - pass.outputs.begin) * to.values.pitch;
    I* labels =
        Mode == Labels::none ? nullptr : to.labels.as<I>() + (o - pass.outputs.begin) * to.labels.pitch;
    cover<T, kVectors>(count * length, [&](auto group) INLINE_LAMBDA {
      reduce_window<Mode>(walk, from.values.as<const S>(), from.labels.as<const T>(), values, labels, group);
    });
  }
}

// The lanes are consecutive outputs. A lane ignores the taps that put it off the row.
template <Labels Mode, int Stride, class T, class S, class D>
void reduce_within(const Pass pass, int64_t rows, const Candidates from, const Candidates to) {
  const Vec<T> lowest(-std::numeric_limits<T>::infinity());
  const auto offsets = lane_numbers<T>() * Stride;
  const int64_t lanes = lesser(kLanes<T>, pass.outputs.size());
  for (int64_t next = pass.outputs.begin; next < pass.outputs.end; next += kLanes<T>) {
    const int64_t o = lesser(next, pass.outputs.end - lanes);
    const auto pixels = [&](int64_t tap)
                            INLINE_LAMBDA { return offsets + Label<T>(pass.axis.position(o, tap)); };
    const auto real = [&](int64_t tap)
                          INLINE_LAMBDA { return lanes_within<T>(pixels(tap), pass.axis.inputs); };
    const auto number = [&](int64_t tap) INLINE_LAMBDA {
      return pass.number_taps ? Vec<T>(label<T>(tap)) : std::bit_cast<Vec<T>>(pixels(tap));
    };
    Vec<T> first_real(label<T>(kNoTap));
    for (int64_t tap = pass.axis.kernel; tap-- > 0;) first_real = choose(real(tap), number(tap), first_real);

    for_each_run<kVectors>(rows, [&](int64_t row, auto count) INLINE_LAMBDA {
      constexpr int kCount = decltype(count)::value;
      std::array<Vec<T>, kCount> best, winner;
      unrolled<kCount>([&](auto u) INLINE_LAMBDA { best[u] = lowest, winner[u] = first_real; });
      const S* source =
          from.values.as<const S>() + row * from.values.pitch + pass.axis.position(o, 0) - pass.first;
      if constexpr (Mode == Labels::start) {  // The same place in the next tile.
        unrolled<kCount * Stride>([&](auto u) INLINE_LAMBDA {
          fetch_ahead<0>(source, (rows + u / Stride) * from.values.pitch + u % Stride * kLanes<T>);
        });
      }
      for (int64_t tap = 0; tap < pass.axis.kernel; ++tap, source += pass.axis.dilation) {
        const auto on_row = real(tap);
        unrolled<kCount>([&](auto u) INLINE_LAMBDA {
          const Vec<T> value =
              choose(on_row, load_strided<T, Stride>(source + u * from.values.pitch), lowest);
          if constexpr (Mode == Labels::none) {
            best[u] = larger(value, best[u]);
          } else {
            offer(value, number(tap), best[u], winner[u]);
          }
        });
      }
      unrolled<kCount>([&](auto u) INLINE_LAMBDA {
        D* values = to.values.as<D>() + (row + u) * to.values.pitch + o - pass.outputs.begin;
        lanes == kLanes<T> ? store(values, best[u]) : store(values, best[u], lanes);
        if constexpr (Mode == Labels::start) {
          store(to.labels.as<T>() + (row + u) * to.labels.pitch + o - pass.outputs.begin, winner[u], lanes);
        }
      });
    });
  }
}

// Calls `body<Mode, S, D>()` for a pass whose source has no labels.
template <class T, class Body>
void dispatch_unlabelled(const Candidates& from, const Candidates& to, Body&& body) {
  if (to.values.dtype != kRealDType<T>) {
    return dispatch_storage<T>(to.values.dtype,
                               [&]<class D> { body.template operator()<Labels::none, T, D>(); });
  }
  dispatch_storage<T>(from.values.dtype, [&]<class S> {
    if (to.labels.present()) return body.template operator()<Labels::start, S, T>();
    body.template operator()<Labels::none, S, T>();
  });
}

}  // namespace

template <class T>
void MaxPasses<T>::across_rows(const Pass& pass, int64_t length, const Candidates& from,
                               const Candidates& to) {
  if (!from.labels.present()) {
    return dispatch_unlabelled<T>(from, to, [&]<Labels Mode, class S, class D> {
      reduce_across<Mode, T, S, D>(pass, length, from, to);
    });
  }
  if (to.labels.dtype == kRealDType<T>) return reduce_across<Labels::finish, T, T, T>(pass, length, from, to);
  dispatch_storage<T>(to.values.dtype, [&]<class D> {
    dispatch_integer(to.labels.dtype,
                     [&]<class I> { reduce_across<Labels::finish, T, T, D, I>(pass, length, from, to); });
  });
}

template <class T>
void MaxPasses<T>::within_rows(const Pass& pass, int64_t rows, const Candidates& from, const Candidates& to) {
  dispatch_unlabelled<T>(from, to, [&]<Labels Mode, class S, class D> {
    (pass.axis.stride == 1 ? reduce_within<Mode, 1, T, S, D> : reduce_within<Mode, 2, T, S, D>)(pass, rows,
                                                                                                from, to);
  });
}

template struct MaxPasses<float>;
template struct MaxPasses<double>;

}  // namespace regionops::inline CPU_CAPABILITY
