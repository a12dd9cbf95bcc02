// A convolution as its patch matrix times its filters, through cuBLASLt. With few pixels, cuDNN's
// f32 engines leave most of a GPU idle, where cuBLASLt splits the long sums among its blocks.
#include "tandem/ops/cuda/contraction.h"
#include "tandem/ops/cuda/conv_plan.h"
#include "tandem/ops/cuda/launch.h"
#include "tandem/ops/matmul.h"

namespace tandem::cuda_backend {
namespace {

constexpr int64_t most_pixels = 4096;
constexpr int64_t most_patch_elements = int64_t{1} << 22;
constexpr int64_t fewest_filters = 32;

class PatchConvolution final : public ContractionKernel {
 public:
  PatchConvolution(const KernelRequest& request, const ConvProblem& problem)
      : ContractionKernel(request), is_channels_last_(problem.order.back() == 1) {
    const auto& [image, filters, output] = problem.shapes;
    const Spec weight(f32, filters, problem.device);
    take_as(request, 0, problem.spec(0));
    take_as(request, 1, weight);
    finish_with(request, request.attrs[0]);

    const int64_t batch = output[0];
    const int64_t count = output[1];
    const int64_t pixels = output[2] * output[3];
    const int64_t depth = weight.numel() / count;
    const auto rows = [&](const Shape& shape) { return Spec(f32, shape, problem.device); };
    const std::array factors =
        is_channels_last_ ? std::array{rows({batch * pixels, depth}),
                                       Spec(f32, {depth, count}, {1, depth}, problem.device)}
                          : std::array{rows({count, depth}), rows({batch, depth, pixels})};
    const Spec result =
        rows(is_channels_last_ ? Shape{batch * pixels, count} : Shape{batch, count, pixels});
    product_ = prepare_matmul(
        {ops::matmul, factors, {&result, 1}, {0}, request.threads, request.settings});
    product_offset_ = reserve(product_->workspace_bytes);

    const auto& [size, stride, padding, dilation] = problem.attrs.window;
    if (size.height * size.width * stride.height * stride.width == 1 &&
        image[2] * image[3] == pixels)
      return;  // The image is its own patch matrix.
    params_ = {.count = batch * pixels * depth,
               .channels = image[1],
               .is_channels_last = is_channels_last_ ? 1 : 0,
               .image_size = {image[2], image[3]},
               .output_size = {output[2], output[3]},
               .window = {size.height, size.width},
               .stride = {stride.height, stride.width},
               .padding = {padding.top, padding.left},
               .dilation = {dilation.height, dilation.width}};
    std::ranges::copy(problem.spec(0).strides(), params_.image_strides);
    stage_.emplace(*gpu, "patches.cuh", "PatchParams", "stage_patches(p);");
    patches_offset_ = reserve(params_.count * size_of(f32));
  }

  void run(const Buffers& buffers) const override {
    const void* patches = operand(buffers, 0);
    if (stage_) {
      PatchParams params = params_;
      params.image = patches;
      patches = params.patches = buffers.workspace + patches_offset_;
      stage_->launch(&params, params.count);
    }
    std::array factors{operand(buffers, 1), patches};
    if (is_channels_last_) std::swap(factors[0], factors[1]);
    product_->run({factors.data(), buffers.outputs, buffers.workspace + product_offset_});
    finish(buffers);
  }

 private:
  bool is_channels_last_;
  KernelPtr product_;
  std::optional<Function> stage_;
  PatchParams params_{};
  int64_t product_offset_ = 0, patches_offset_ = 0;
};

}  // namespace

KernelPtr prepare_patch_conv(const KernelRequest& request) {
  const ConvProblem problem(request);
  const Shape& output = problem.shapes[2];
  const int64_t pixels = output[0] * output[2] * output[3];
  const bool suits = problem.op == &ops::conv2d && problem.dtype == f32 && !problem.settings.tf32 &&
                     problem.attrs.groups == 1 && output[1] >= fewest_filters &&
                     pixels <= most_pixels && request.inputs[0].numel() != 0 &&
                     problem.spec(2) == request.outputs[0] &&
                     request.inputs[1].numel() / output[1] * pixels <= most_patch_elements;
  return suits ? std::make_unique<PatchConvolution>(request, problem) : nullptr;
}

}  // namespace tandem::cuda_backend
