#pragma once

#include "core/view.h"

namespace regionops {

// How the samples of an output become one number.
enum class Reduction : uint8_t {
  mean,
  max,     // The first of the largest, with its number in `argmax` if that is present.
  select,  // The one that `argmax` names: the linear map that a maximum applied.
};

struct Pooled {
  Image values, argmax;
  Reduction reduction;
  // Whether sample 0 wins until something beats it. If not, a cell with nothing above -inf is 0, with no
  // argmax.
  bool first_sample_leads;
};

}  // namespace regionops
