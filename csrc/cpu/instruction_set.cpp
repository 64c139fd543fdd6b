#include "cpu/instruction_set.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>

#include "core/library.h"

namespace regionops {
namespace {

// In the order of Backend.
constexpr std::array<std::string_view, 3> kNames{"baseline", "avx2", "avx512"};

Backend best_supported() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) {
    return Backend::baseline;
  }
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Backend::avx512 : Backend::avx2;
#else
  return Backend::baseline;
#endif
}

Backend choose() {
  const char* forced = std::getenv("REGIONOPS_CPU");
  if (forced == nullptr || *forced == '\0') return lesser(best_supported(), kNewestBuilt);
  const auto* found = std::ranges::find(kNames, forced);
  require(found != kNames.end(), "REGIONOPS_CPU must be avx512, avx2 or baseline, but is '", forced, "'");
  const auto chosen = static_cast<Backend>(found - kNames.begin());
  require(chosen <= best_supported(), "REGIONOPS_CPU is ", forced, ", which this CPU does not have");
  require(chosen <= kNewestBuilt, "REGIONOPS_CPU is ", forced, ", which this build leaves out");
  return chosen;
}

}  // namespace

Backend instruction_set() {
  static const Backend chosen = choose();
  return chosen;
}

#ifdef REGIONOPS_DEFINES_SCHEMAS
static std::string instruction_set_name() {
  return std::string(kNames.at(static_cast<size_t>(instruction_set())));
}

STABLE_TORCH_LIBRARY_FRAGMENT(regionops, library) { library.def("_instruction_set() -> str"); }
STABLE_TORCH_LIBRARY_IMPL(regionops, CompositeExplicitAutograd, library) {
  library.impl("_instruction_set", TORCH_BOX(&instruction_set_name));
}
#endif

}  // namespace regionops
