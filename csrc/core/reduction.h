#pragma once

#include <cstdint>

namespace regionops {

// How the samples of an output become one number.
enum class Reduction : uint8_t {
  mean,
  max,      // The first of the largest, with its number in `argmax` if that is present.
  select,   // The one that `argmax` names: the linear map that a maximum applied.
};

}  // namespace regionops
