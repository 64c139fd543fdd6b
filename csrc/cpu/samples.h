// Pools bilinear samples that do not separate into two axes: rotated boxes and maxima.
//
// An output pixel is a "cell". The taps of a group of cells are computed together, in vectors, and then serve
// every channel of a window.
#pragma once

#include "core/reduction.h"
#include "cpu/lanes.h"
#include "cpu/sweep.h"
#include "geometry/linear.h"

namespace regionops::inline CPU_CAPABILITY {

inline constexpr int kGroupCells = 16;
inline constexpr int kCellsPerStep = 4;  // Of the Lookaheads.
inline constexpr int kMostSlots = 512;

// Room for a vector more, which also keeps several of these from competing for the same sets of the cache.
template <class T>
using PerSlot = std::array<T, kMostSlots + kGroupCells>;

// A slot holds one sample of one cell.
template <class T>
struct alignas(64) SampleTable {
  PerSlot<int> top, bottom, left, right;  // `top` is -1 outside the map.
  PerSlot<T> top_left, top_right, bottom_left, bottom_right;

  // Fills whole runs of kGroupCells slots. `position(slot)` must be free of branches for this to vectorise.
  template <class Position>
  INLINE void fill(int slots, int height, int width, Position&& position) {
    const int whole = int(round_up(slots, kGroupCells));
    KEEP_LOOP
    for (int slot = 0; slot < whole; ++slot) {
      BilinearTap<T> tap = bilinear_tap<T>(position(slot), height, width);
      top[slot] = tap.inside ? tap.top : -1;
      bottom[slot] = tap.bottom;
      left[slot] = tap.left;
      right[slot] = tap.right;
      top_left[slot] = tap.top_left;
      top_right[slot] = tap.top_right;
      bottom_left[slot] = tap.bottom_left;
      bottom_right[slot] = tap.bottom_right;
    }
  }

  // Adds `grad` to the four pixels of a sample, which must be inside the map.
  template <class Group>
  INLINE void spread(int64_t slot, const Window& window, int64_t offset, Group group,
                     const Values<Group>& grad) const {
    using V = Group::Value;
    const int64_t first = offset + left[slot] * window.pixel_stride,
                  second = offset + right[slot] * window.pixel_stride;
    const auto add_row = [&](int y, T left_weight, T right_weight) INLINE_LAMBDA {
      if (!window.owned.holds(y)) return;
      T* pixels = window.rows.at<T>(y);
      each(group, [&](auto u) INLINE_LAMBDA {
        group.put(pixels + first, u, multiply_add(V(left_weight), grad[u], group.get(pixels + first, u)));
        group.put(pixels + second, u, multiply_add(V(right_weight), grad[u], group.get(pixels + second, u)));
      });
    };
    add_row(top[slot], top_left[slot], top_right[slot]);
    add_row(bottom[slot], bottom_left[slot], bottom_right[slot]);
  }
};

// A sample of some cell for each of the first slots.
struct Picks {
  std::array<int, kGroupCells> cell{}, sample{};
};

// Consecutive pixels of one image of the pooled tensor.
template <class T>
struct CellGroup {
  int64_t n;
  Range cells;
  int64_t samples;                                                 // Of each cell.
  T weight;                                                        // Of a sample in a mean.
  std::function<void(Range samples, SampleTable<T>& table)> fill;  // The cells of a sample are adjacent.
  std::function<void(const Picks& picks, SampleTable<T>& table)> fill_picked;
};

template <class T>
class SamplePooler {
 public:
  explicit SamplePooler(const Pooled& pooled) : pooled_(pooled) {}

  void forward(const CellGroup<T>& group, const Window& window);
  // The result of a box that is not finite: NaN, with no argmax.
  void poison(const Patch& patch) const {
    fill_patch(pooled_.values, patch, kAllBits);
    if (pooled_.reduction == Reduction::max && pooled_.argmax.present())
      fill_patch(pooled_.argmax, patch, kAllBits);
  }

  // `pooled.values` is the gradient.
  void backward(const CellGroup<T>& group, const Window& window);

 private:
  Pooled pooled_;
  Scratch<T> staging_;
  Scratch<SampleTable<T>> table_;
};

}  // namespace regionops::inline CPU_CAPABILITY
