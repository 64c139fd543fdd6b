// A kernel is a struct of views and parameters with a member `template <Backend> void run() const`.
// Each backend's source file specialises that member, and `launch` in core/library.h picks one.
#pragma once

#include <cstdint>

namespace regionops {

enum class Backend : uint8_t { baseline, avx2, avx512, cuda };

}  // namespace regionops
