// Errors. The operator's name is put in front of them in core/library.h.
#pragma once

#include <sstream>
#include <stdexcept>

namespace regionops {

// One type for all: which Python exception any other becomes depends on the version of torch.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail(parts...);
}

}  // namespace regionops
