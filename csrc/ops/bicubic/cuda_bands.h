// The weights of a resize, in the order in which its tiles read them.
#pragma once

#include "ops/bicubic/cuda.h"

namespace regionops::cuda {

inline constexpr int kRows = 4;   // Of the result, that share their loads.
inline constexpr int kAhead = 3;  // Rows of the source that are loaded together.

// One axis of the resize, or of its transpose.
struct Direction {
  CubicAxis axis;
  bool transposed;

  HOST_DEVICE int64_t targets() const { return transposed ? axis.inputs() : axis.outputs(); }

  int64_t most_sources(int64_t count) const {
    return transposed ? axis.most_readers_of(count) : axis.most_read_by(count);
  }

  DEVICE Range sources(Range of) const {
    return transposed ? axis.readers(of) : Range{axis.window(of.begin).begin, axis.window(of.end - 1).end};
  }

  DEVICE double weight(int64_t target, int64_t source) const {
    double found = 0;
    axis.for_each_tap(transposed ? source : target, [&](int64_t input, double value) {
      if (input == (transposed ? target : source)) found = value;
    });
    return found;
  }
};

// The weights of groups of `Size` consecutive targets on the sources of the whole group, step by step.
template <class T, int Size>
struct Band {
  Span* spans;
  T* weights;  // [steps, groups, Size]
  int groups, steps;

  Band(const Direction& direction)
      : groups(int(ceil_div(direction.targets(), Size))),
        steps(int(round_up(direction.most_sources(Size), Size > 1 ? kAhead : 1))) {}

  HOST_DEVICE int entries() const { return steps * groups * Size; }
  int64_t weight_bytes() const { return round_up(entries() * int64_t{sizeof(T)}, 16); }
  int64_t bytes() const { return weight_bytes() + round_up(groups * int64_t{sizeof(Span)}, 16); }

  void place(char* memory) {
    weights = reinterpret_cast<T*>(memory);
    spans = reinterpret_cast<Span*>(memory + weight_bytes());
  }

  DEVICE void fill(const Direction& direction, int entry) const {
    const int step = entry / (groups * Size), target = entry % (groups * Size);
    const Range sources = direction.sources(block_of(direction.targets(), Size, target / Size));
    if (step == 0 && target % Size == 0) spans[target / Size] = span_of(sources);
    const bool exists = target < direction.targets() && step < sources.size();
    weights[entry] = exists ? T(direction.weight(target, sources.begin + step)) : T(0);
  }
};

template <class T>
struct FillBands {
  Direction y, x;
  Band<T, kRows> down;
  Band<T, 1> across;

  DEVICE void operator()(int64_t i) const {
    i < down.entries() ? down.fill(y, int(i)) : across.fill(x, int(i) - down.entries());
  }
};

}  // namespace regionops::cuda
