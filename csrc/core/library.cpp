#include "core/library.h"

namespace regionops {
namespace {

// Handles stay open for good: closing one would remove what it registered.
[[maybe_unused]] void define(const char* space, const char* schema) {
  TorchLibraryHandle library = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_library_init_fragment(space, __FILE__, __LINE__, &library));
  TORCH_ERROR_CODE_CHECK(aoti_torch_library_def(library, schema));
}

void implement(const char* space, const char* key, std::string_view schema,
               void (*function)(StableIValue*, uint64_t, uint64_t)) {
  const std::string name(schema.substr(0, schema.find('(')));
  TorchLibraryHandle library = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_library_init_impl(space, key, __FILE__, __LINE__, &library));
  TORCH_ERROR_CODE_CHECK(torch_library_impl(library, name.c_str(), function, TORCH_ABI_VERSION));
}

}  // namespace

void Library::add(const char* schema, Boxed function) {
  implement("regionops", REGIONOPS_DISPATCH_KEY, schema, function);
#ifdef REGIONOPS_DEFINES_SCHEMAS
  define("regionops", schema);
  // On meta tensors an operator makes its checks and computes nothing. Python reaches the checks that way.
  define("_regionops_checks", schema);
  implement("_regionops_checks", "Meta", schema, function);
#endif
}

}  // namespace regionops
