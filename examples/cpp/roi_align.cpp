// Calls an operator through libtorch, with no Python:  roi_align path/to/libregionops.so
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>
#include <dlfcn.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 2 || dlopen(argv[1], RTLD_NOW) == nullptr) {
    std::cerr << (argc != 2 ? "give the path of libregionops.so" : dlerror()) << '\n';
    return 1;
  }
  const at::Tensor image = at::arange(1, 37, at::kFloat).view({1, 1, 6, 6});
  const at::Tensor rois = at::tensor({0.F, 1.F, 1.F, 5.F, 5.F}).view({1, 5});

  // input, rois, output_size, spatial_scale, sampling_ratio, aligned, channels_last, argmax
  c10::Stack stack{image, rois, std::vector<int64_t>{2, 2}, 1.0, 0, false, false, std::nullopt};
  c10::Dispatcher::singleton().findSchemaOrThrow("regionops::roi_align", "").callBoxed(stack);

  const at::Tensor pooled = stack[0].toTensor().flatten();
  for (int64_t i = 0; i < pooled.size(0); ++i) std::cout << pooled[i].item<float>() << '\n';
}
