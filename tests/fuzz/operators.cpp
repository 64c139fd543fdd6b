// A libFuzzer target that calls every operator through the dispatcher. Calls are mostly well formed, so that
// they reach the plans and kernels, with any argument liable to be wrong. An exception is a fine answer.
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scalar_tensor.h>

#include <bit>
#include <limits>
#include <span>

namespace {

using Ints = std::vector<int64_t>;
using c10::IValue;
using c10::Stack;

class Fuzzer {
 public:
  Fuzzer(const uint8_t* data, size_t size) : bytes_(data, size) {}

  void run() {
    dtype_ = pick({at::kFloat, at::kHalf, at::kBFloat16, at::kDouble});
    (this->*pick({&Fuzzer::roi_align, &Fuzzer::pyramid, &Fuzzer::border_align, &Fuzzer::bicubic,
                  &Fuzzer::max_pool, &Fuzzer::voxels, &Fuzzer::points}))();
  }

 private:
  template <class T>
  T pick(std::initializer_list<T> options) {
    return options.begin()[between(0, std::ssize(options) - 1)];
  }
  bool flag() { return between(0, 1) == 1; }
  bool rarely() { return between(0, 255) >= 252; }
  int64_t between(int64_t low, int64_t high) {
    uint64_t bits = 0;
    for (int64_t range = high - low; range > 0 && !bytes_.empty(); range >>= 8, bytes_ = bytes_.subspan(1)) {
      bits = bits << 8 | bytes_[0];
    }
    return low + int64_t(bits % uint64_t(std::max<int64_t>(high - low + 1, 1)));
  }
  int64_t number(int64_t low, int64_t high) {
    return rarely() ? pick<int64_t>({-1, 0, INT64_MIN, INT64_MAX, int64_t{1} << 31, int64_t{1} << 62})
                    : between(low, high);
  }
  // For arguments that cost no memory however large they are.
  int64_t stretch(int64_t low, int64_t high) {
    return rarely() ? between(low, INT32_MAX) : number(low, high);
  }

  double real() {
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    if (rarely())
      return pick(
          {kInfinity, -kInfinity, kInfinity - kInfinity, 3e38, -3e38, 1e300, -1e300, 1e-40, 1e9, -1e9});
    return rarely() ? std::bit_cast<float>(uint32_t(between(0, UINT32_MAX))) : double(between(-40, 215)) / 4;
  }
  double scale() { return flag() ? real() : 1.0; }

  at::Tensor image(int64_t channels) {
    return features({between(0, 2), channels, between(1, 40), between(1, 70)});
  }
  at::Tensor features(const Ints& sizes) { return at::ones(sizes, dtype_); }

  at::Tensor table(const Ints& sizes) {
    const at::Tensor values = at::empty(sizes, at::kDouble);
    std::generate_n(values.data_ptr<double>(), values.numel(), [&] { return real(); });
    return values.to(pick({at::kFloat, at::kDouble}));
  }

  at::Tensor rois(int64_t columns) {
    const at::Tensor boxes = table({between(0, 5), columns});
    if (!rarely()) boxes.select(1, 0).fill_(between(0, 1));
    return boxes;
  }

  // Another layout, and sometimes another shape, dtype or index.
  at::Tensor disturbed(at::Tensor tensor) {
    if (tensor.dim() == 4 && flag()) tensor = tensor.contiguous(at::MemoryFormat::ChannelsLast);
    if (!tensor.is_floating_point() && tensor.numel() > 0 && rarely()) {
      tensor = tensor.clone(at::MemoryFormat::Contiguous);
      tensor.view(-1)[between(0, tensor.numel() - 1)].copy_(at::scalar_tensor(stretch(-2, 300), at::kLong));
    }
    if (!rarely()) return tensor;
    const int64_t dim = between(0, tensor.dim() - 1);
    switch (between(0, 3)) {
      case 0:
        return tensor.narrow(dim, 0, tensor.size(dim) / 2);
      case 1:
        return flag() ? tensor.unsqueeze(0) : tensor.select(dim, 0);
      case 2:
        return tensor.transpose(dim, -1);
      default:
        return tensor.to(pick({at::kHalf, at::kDouble, at::kByte, at::kInt, at::kBool}));
    }
  }

  Stack call(const std::string& name, Stack stack, const Stack& more = {}, const Stack& last = {}) {
    stack.append_range(more);
    stack.append_range(last);
    for (IValue& value : stack) {
      if (value.isTensor()) value = disturbed(value.toTensor());
      if (!value.isIntList() || !rarely()) continue;
      Ints list = value.toIntVector();
      list.resize(between(0, 5), 1);
      if (!list.empty()) list[between(0, std::ssize(list) - 1)] = number(0, 9);
      value = list;
    }
    c10::Dispatcher::singleton().findSchemaOrThrow(("regionops::" + name).c_str(), "").callBoxed(stack);
    return stack;
  }

  void roi_align() {
    const at::Tensor x = image(between(0, 40)), boxes = rois(flag() ? 5 : 6);
    const Ints size{number(0, 9), number(0, 19)};
    Stack how{scale(), number(-1, 5), flag(), flag()};
    if (boxes.size(1) == 6) {
      how.emplace_back(flag());
      call("roi_align_rotated_backward",
           {call("roi_align_rotated", {x, boxes, size}, how)[0], boxes, x.sizes()}, how);
      return;
    }
    const Stack pooled = flag() ? call("roi_align_max_with_argmax", {x, boxes, size}, how) : Stack(2);
    const Stack mean = call("roi_align", {x, boxes, size}, how, {pooled[1]});
    call("roi_align_backward", {mean[0], boxes, x.sizes()}, how, {pooled[1]});
  }

  void pyramid() {
    const at::Tensor x = image(between(0, 20)), boxes = rois(5),
                     y = features({x.size(0), x.size(1), between(1, 9), between(1, 9)});
    const std::vector scales{scale(), scale() / 2};
    const IValue levels = call("roi_levels", {boxes, scales, scale() * 20, stretch(0, 5)})[0];
    const Stack how{scales, number(-1, 3), flag(), flag()};
    const Stack pooled =
        call("multiscale_roi_align",
             {std::vector{disturbed(x), disturbed(y)}, boxes, levels, Ints{number(0, 5)}}, how);
    Ints sizes = x.sizes().vec();
    sizes.append_range(y.sizes());
    call("multiscale_roi_align_backward", {pooled[0], boxes, levels, sizes}, how);
  }

  void border_align() {
    const at::Tensor x = image(4 * between(0, 20)), boxes = table({x.size(0), between(0, 19), 4});
    const Stack how{number(1, 300), flag()}, pooled = call("border_align_with_argmax", {x, boxes}, how);
    call("border_align_select", {x, boxes}, how, {pooled[1]});
    call("border_align_backward", {pooled[0], boxes, x.sizes()}, how, {pooled[1]});
  }

  void bicubic() {
    const at::Tensor x = image(between(0, 20));
    const Ints size{number(1, 70), number(1, flag() ? 40 : 600)};
    const auto factor = [&] { return flag() ? IValue(real()) : IValue(); };
    const Stack how{flag(), factor(), factor(), flag(), flag()},
        resized = call("upsample_bicubic2d", {x, size}, how);
    call("upsample_bicubic2d_backward_into", {resized[0], size, x.sizes()}, how, {x});
  }

  void max_pool() {
    const at::Tensor x = image(between(0, 20));
    const auto pair = [&](int64_t low, int64_t high) { return Ints{stretch(low, high), stretch(low, high)}; };
    const Stack how{pair(1, 19), pair(1, 4), Ints{number(0, 4), number(0, 4)}, pair(1, 3), flag(), flag()};
    call("max_pool2d", {x}, how);
    const Stack pooled = call("max_pool2d_with_indices", {x}, how, {flag()});
    call("max_pool2d_select", {x}, how, {pooled[1]});
    call("max_pool2d_expand_indices", {pooled[1], x.sizes()}, how);
    call("max_pool2d_with_indices_backward", {pooled[0], x.sizes()}, how, {pooled[1]});
  }

  void voxels() {
    const at::Tensor boxes = table({between(0, 4), 7}), pts = table({between(0, 40), 3});
    const at::Tensor x = features({pts.size(0), between(0, 40)});
    const bool dense = flag(), batched = flag();
    const auto side = [&] { return dense ? number(1, 6) : stretch(1, 600); };
    const Ints grid{side(), side(), side()};
    const auto samples = [&](const at::Tensor& of) {
      return batched ? IValue(at::full({of.size(0)}, number(0, 2), at::kLong)) : IValue();
    };
    const Stack index = call("roi_voxelize", {boxes, pts, grid, flag() ? IValue(number(1, 4)) : IValue(),
                                              flag(), scale(), samples(boxes), samples(pts)});
    const Stack lists{index[1], index[2], dense ? index[0] : IValue(),
                      dense ? Ints{boxes.size(0), grid[0], grid[1], grid[2]} : Ints{}};
    const Stack winners = flag() ? call("voxel_max_pool_with_winners", {x}, lists) : Stack(2);
    call("voxel_pool_backward", {call("voxel_pool", {x}, lists, {winners[1]})[0], pts.size(0)}, lists,
         {winners[1]});
  }

  void points() {
    const at::Tensor boxes = table({between(0, 2), between(0, 4), 7}),
                     pts = table({boxes.size(0), between(0, 30), 3});
    const Stack how{flag(), scale()};
    call(flag() ? "points_in_boxes_all" : "points_in_boxes_part", {pts, boxes}, how);
    const at::Tensor chosen = call("roipoint_indices", {pts, boxes, between(-1, 9)}, how)[0].toTensor();
    const Stack lists{IValue(), chosen.flatten(), IValue(), Ints{}, IValue()};
    const int64_t count = pts.size(0) * pts.size(1);
    call("voxel_pool_backward", {call("voxel_pool", {features({count, between(0, 20)})}, lists)[0], count},
         lists);
  }

  std::span<const uint8_t> bytes_;
  at::ScalarType dtype_ = at::kFloat;
};

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    Fuzzer(data, size).run();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
  return 0;
}
