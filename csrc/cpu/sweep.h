// Brings regions of feature maps to a kernel with the channels in the vector lanes.
//
// Regions are visited from the top of a map down. A ring holds the rows that they currently overlap,
// transposed from NCHW, so each row is moved once and stays in cache for as long as it is needed. Going
// backward the ring holds sums: a task owns its rows and channels, and adds regions in an order that no
// thread count changes.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "cpu/band_passes.h"
#include "cpu/streaming.h"

namespace regionops::inline CPU_CAPABILITY {

enum class Direction : uint8_t { forward, backward };

// The pixels that a region can touch.
struct Footprint {
  int64_t region, level, image;
  Range rows, columns;
  int64_t pooled_image;
  Range cells;                 // Its pixels in that image of the pooled tensor.
  int64_t reads;               // How many pixel values it needs from each channel.
  std::span<const char> plan;  // What the kernel will read about it, if anything.
};

// What a kernel sees of a map. The value at (y, x) of the c-th channel of a part is at
// rows.at(y)[x * pixel_stride + c * channel_stride + part * part_stride].
struct Window {
  RowSet rows;
  int64_t pixel_stride, channel_stride, part_stride;
  Range channels;  // Within a part.
  Lookaheads* ahead;
  Range owned;           // The rows that may be added to.
  bool streams = false;  // Going forward, the pooled pixels should go through a Streamer.
};

struct Sweep {
  using Visit = std::function<void(const Footprint&, const Window&)>;

  std::span<const Image> levels;
  Image pooled, argmax;
  int64_t steps;  // How often a visit steps the window's Lookaheads.
  std::vector<Footprint> footprints;
  std::function<Visit()> make_visitor;  // Called once on each thread.
  int64_t parts = 1;                    // The channels are this many equal groups, visited together.
  // A ring of this many pixels is one vector deep, and one of a quarter as many is twice as deep. The more a
  // visit costs beside its arithmetic, the larger this should be. Fitted on AMD Zen 3.
  int64_t ring_pixels = 384 << 10;
  bool unpadded =
      false;            // Going backward, the kernel takes all channels at once, and needs no whole vectors.
  bool planar = false;  // The kernel reads NCHW in place, kPlanarChannels at a time, however busy the map is.
  bool can_stream = false;  // The kernel heeds Window::streams.
  double read_cost = 4;     // Of a value read from a plane in place, in pixels moved to the ring.
  int64_t least_depth = 2;  // Fewer channels than this, or than a quarter of a vector, are left as planes.

  static constexpr int64_t kPlanarChannels = 8;

  template <class T>
  void run(Direction direction) {
    direction == Direction::forward ? read<T>() : accumulate<T>();
  }

  // Visits every footprint, the empty ones too, for every channel.
  template <class T>
  void read();

  // Overwrites the maps with what the visits add to zero. Windows hold T, with a channel_stride of 1.
  template <class T>
  void accumulate();
};

}  // namespace regionops::inline CPU_CAPABILITY
