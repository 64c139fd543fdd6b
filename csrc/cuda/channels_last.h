#pragma once

#include <optional>

#include "core/view.h"
#include "cuda/launch.h"

namespace regionops::cuda {

// The image itself if its channels are adjacent already, otherwise a copy in which they are.
class ChannelsLast {
 public:
  explicit ChannelsLast(const Image& image);

  const Image& operator*() const { return image_; }

 private:
  std::optional<Workspace<char>> memory_;
  Image image_;
};

}  // namespace regionops::cuda
