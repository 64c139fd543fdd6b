// Registers operators with PyTorch's dispatcher, and sends their work to a backend.
//
// Operator files are compiled once into the CPU library, which also defines the schemas, and once into the
// CUDA library.
#pragma once

#include <torch/csrc/stable/library.h>

#include <new>
#include <string>
#include <string_view>

#include "core/backend.h"
#include "core/error.h"
#include "core/tensor.h"

#ifdef REGIONOPS_CUDA
#include "cuda/session.h"
#else
#include "cpu/instruction_set.h"
#endif

namespace regionops {

// Runs `kernel` on the device of `peer`.
template <class Kernel>
void launch(const Tensor& peer, const Kernel& kernel) {
  if (is_meta(peer)) return;
#ifdef REGIONOPS_CUDA
  const cuda::Session session(device_type_of(peer), peer.get_device_index());
  kernel.template run<Backend::cuda>();
#else
  if constexpr (kNewestBuilt >= Backend::avx512) {
    if (instruction_set() == Backend::avx512) return kernel.template run<Backend::avx512>();
  }
  if constexpr (kNewestBuilt >= Backend::avx2) {
    if (instruction_set() == Backend::avx2) return kernel.template run<Backend::avx2>();
  }
  kernel.template run<Backend::baseline>();
#endif
}

class Library {
 public:
  template <auto Function>
  Library& add(const char* schema) {
    const std::string_view text = schema;
    kName<Function> = text.substr(0, text.find_first_of(".("));
    add(schema, named<Function>);
    return *this;
  }

 private:
  using Boxed = void (*)(StableIValue*, uint64_t, uint64_t);
  static void add(const char* schema, Boxed function);

  template <auto Function>
  static inline std::string_view kName;

  template <auto Function>
  static void named(StableIValue* stack, uint64_t arguments, uint64_t results) {
    try {
      TORCH_BOX(Function)(stack, arguments, results);
    } catch (const std::bad_alloc&) {
      fail(kName<Function>, ": out of memory");
    } catch (const std::length_error&) {
      fail(kName<Function>, ": out of memory");
    } catch (const std::runtime_error& error) {
      fail(kName<Function>, ": ", error.what());
    }
  }
};

}  // namespace regionops
