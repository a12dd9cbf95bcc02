// Matmuls and convolutions through oneDNN, in the dtype of their first input: f32, bf16 or f16.
#include <cstring>

#include "tandem/ops/conv.h"
#include "tandem/ops/cpu/gemm/gemm.h"
#include "tandem/ops/cpu/onednn/pieces.h"
#include "tandem/ops/matmul.h"
#include "tandem/runtime/internal/threads.h"

namespace tandem::cpu_backend {
namespace onednn {
namespace {

using Tag = dnnl::memory::format_tag;

// With fewer multiplies, the call of a primitive costs about as much as widening does.
constexpr int64_t least_multiplies = 1 << 18;

// Of the last two axes, if the rows or the columns are contiguous and apart.
std::optional<Strides> matrix_strides(const Spec& x) {
  const int64_t rows = x.shape()[x.rank() - 2];
  const int64_t columns = x.shape().back();
  const int64_t down = x.strides()[x.rank() - 2];
  const int64_t across = x.strides().back();
  if ((columns == 1 || across == 1) && (rows == 1 || down >= columns))
    return Strides{std::max(down, columns), 1};
  if (down == 1 && across >= rows) return Strides{1, across};
  return std::nullopt;
}

// Where matrix `index` of the output's batch starts in `x`.
int64_t matrix_at(const Spec& x, const Spec& output, int64_t index) {
  const Strides strides = broadcast_strides(x, output.rank());
  int64_t first = 0;
  for (int axis = output.rank() - 3; axis >= 0; index /= output.shape()[axis--])
    first += index % output.shape()[axis] * strides[axis];
  return first;
}

KernelPtr matmul(const KernelRequest& request) {
  const Spec& b = request.inputs[1];
  const Spec& output = request.outputs[0];
  const DType dtype = output.dtype();
  const int64_t depth = b.shape()[b.rank() - 2];
  const int64_t columns = b.shape().back();
  const bool is_shared = b.numel() == depth * columns;
  const Spec a = is_shared && request.inputs[0].is_row_major()
                     ? Spec(dtype, {output.numel() / columns, depth})
                     : request.inputs[0];
  const int64_t rows = a.shape()[a.rank() - 2];
  const int64_t matrices = output.numel() / (rows * columns);
  const std::optional<Strides> a_strides = matrix_strides(a);
  const std::optional<Strides> b_strides = matrix_strides(b);
  if (!a_strides || !b_strides || (matrices > 1 && rows * depth * columns < least_multiplies))
    return nullptr;
  // After a transposed A, as in a weight's gradient, B is data: a packed copy would serve once.
  const bool packs = is_shared && ((*a_strides)[1] == 1 || b.dtype() != dtype);
  if (!packs && b.dtype() != dtype) return nullptr;

  Pieces pieces(request, DNNL_ARG_SRC, DNNL_ARG_DST, packs);
  const Cut cut(request, matrices * rows, packs ? columns : 0);
  const int64_t blocks = ceil_div(cut.blocks, matrices);
  for (int64_t index = 0; index < cut.panels * matrices * blocks; ++index) {
    const Range channels = cut.panel(columns, index / (matrices * blocks));
    const int64_t matrix = index / blocks % matrices;
    const auto [first, size] = piece_of(rows, blocks, index % blocks);
    const Slice weight{describe(b.dtype(), {depth, channels.size}, *b_strides),
                       matrix_at(b, output, matrix) + (channels.begin * (*b_strides)[1])};
    const Slice source{describe(dtype, {size, depth}, *a_strides),
                       matrix_at(a, output, matrix) + (first * (*a_strides)[0])};
    const Slice target{describe(dtype, {size, channels.size}, Tag::ab),
                       ((matrix * rows) + first) * columns};
    const auto primitive = [&](const Desc& layout) {
      return dnnl::matmul::primitive_desc(
          engine(), source.desc, layout,
          pieces.has_bias() ? describe(dtype, {1, channels.size}, Tag::ab) : Desc(), target.desc,
          with_user_scratchpad(), true);
    };
    if (!pieces.add({channels, weight}, source, target, primitive)) return nullptr;
  }
  return pieces.contraction();
}

// The three convolution ops, described from the forward pass's tensors.
class Convolution {
 public:
  Convolution(const KernelRequest& request, const Spec& image, const Spec& weight,
              const Spec& output)
      : request_(&request),
        window_(request.attrs.as<ConvAttrs>().window),
        groups_(request.attrs.as<ConvAttrs>().groups),
        image_(image.shape()),
        output_(output.shape()),
        weight_(weight) {}

  KernelPtr prepare() const {
    const bool is_summed = is(ops::conv2d_weight_gradient);
    const bool is_reversed = is(ops::conv2d_input_gradient);
    Pieces pieces(*request_, is_reversed ? DNNL_ARG_DIFF_DST : DNNL_ARG_SRC,
                  is_reversed ? DNNL_ARG_DIFF_SRC
                  : is_summed ? DNNL_ARG_DIFF_DST
                              : DNNL_ARG_DST,
                  true);
    if ((is_reversed && pieces.has_bias()) || weight_.is_broadcast()) return nullptr;
    const int64_t channels = (is_reversed ? image_ : output_)[1];
    const Cut cut(*request_, image_[0] * most_bands(), groups_ > 1 || is_summed ? 0 : channels);
    for (int64_t index = 0; index < cut.panels; ++index) {
      const Panel panel = panel_of(cut.panel(channels, index));
      for (const Region& region : regions(cut.blocks)) {
        if (!add(panel, region, pieces)) return nullptr;
      }
    }
    return is_summed ? pieces.weight_gradient() : pieces.contraction();
  }

 private:
  // Whole images, or some rows of one. Either way it is consecutive in memory.
  struct Region {
    Range images, image_rows, output_rows;
  };

  bool is(const Op& op) const { return &request_->op == &op; }
  DType dtype() const { return request_->inputs[0].dtype(); }
  int64_t reach() const { return ((window_.size.height - 1) * window_.dilation.height) + 1; }
  int64_t top_of(int64_t output_row) const {
    return (output_row * window_.stride.height) - window_.padding.top;
  }

  // Band `index` of the rows that the op writes or sums over, with the rows that touch them.
  Region band(int64_t image, int64_t count, int64_t index) const {
    const auto between = [](int64_t begin, int64_t end, int64_t size) {
      return Range{std::max<int64_t>(begin, 0), std::min(end, size) - std::max<int64_t>(begin, 0)};
    };
    if (!is(ops::conv2d_input_gradient)) {
      const Range rows = piece_of(output_[2], count, index);
      return {{image, 1},
              between(top_of(rows.begin), top_of(rows.begin + rows.size - 1) + reach(), image_[2]),
              rows};
    }
    const Range rows = piece_of(image_[2], count, index);
    const int64_t padded = rows.begin + window_.padding.top;
    return {{image, 1},
            rows,
            between(ceil_div(std::max<int64_t>(padded - reach() + 1, 0), window_.stride.height),
                    ((padded + rows.size - 1) / window_.stride.height) + 1, output_[2])};
  }

  // A band is at least a window high, so its padding is less than a window, as oneDNN expects.
  int64_t most_bands() const {
    const bool has_gaps = window_.stride.height > reach() ||
                          std::max(window_.padding.top, window_.padding.bottom) >= reach();
    return has_gaps ? 1 : std::clamp<int64_t>(image_[2] / reach(), 1, output_[2]);
  }

  std::vector<Region> regions(int64_t wanted) const {
    const int64_t bands = wanted / image_[0];
    std::vector<Region> found;
    if (bands > 1) {
      for (int64_t index = 0; index < image_[0] * bands; ++index)
        found.push_back(band(index / bands, bands, index % bands));
      return found;
    }
    const int64_t count = std::min(wanted, image_[0]);
    for (int64_t index = 0; index < count; ++index)
      found.push_back({piece_of(image_[0], count, index), {0, image_[2]}, {0, output_[2]}});
    return found;
  }

  Panel panel_of(Range channels) const {
    const int axis = is(ops::conv2d_input_gradient) ? 1 : 0;
    Shape shape = weight_.shape();
    Strides strides = weight_.strides();
    for (int64_t& stride : strides) stride = std::max<int64_t>(stride, 1);
    if (groups_ == 1) {
      shape[axis] = channels.size;
    } else {
      shape[0] /= groups_;
      strides.insert(0, strides[0] * shape[0]);
      shape.insert(0, groups_);
    }
    return {channels, {describe(weight_.dtype(), shape, strides), channels.begin * strides[axis]}};
  }

  Slice slice_of(const Shape& whole, Range images, Range rows, int64_t channels) const {
    return {describe(dtype(), {images.size, channels, rows.size, whole[3]}, Tag::nhwc),
            ((images.begin * whole[2]) + rows.begin) * whole[3] * whole[1]};
  }

  bool add(const Panel& panel, const Region& region, Pieces& pieces) const {
    constexpr auto direct = dnnl::algorithm::convolution_direct;
    const auto& [images, image_rows, output_rows] = region;
    if (image_rows.size <= 0 || output_rows.size <= 0) return false;
    const bool is_reversed = is(ops::conv2d_input_gradient);
    const int64_t channels = panel.channels.size;
    const Slice image = slice_of(image_, images, image_rows, is_reversed ? channels : image_[1]);
    const Slice output =
        slice_of(output_, images, output_rows, is_reversed ? output_[1] : channels);
    const int64_t end = top_of(output_rows.begin + output_rows.size - 1) + reach();
    const Sizes before{image_rows.begin - top_of(output_rows.begin), window_.padding.left};
    const Sizes after{std::max<int64_t>(end - image_rows.begin - image_rows.size, 0),
                      window_.padding.right};
    const Sizes stride{window_.stride.height, window_.stride.width};
    const Sizes gaps{window_.dilation.height - 1, window_.dilation.width - 1};
    const auto forward = [&](dnnl::prop_kind kind, const Desc& weight) {
      return dnnl::convolution_forward::primitive_desc(
          engine(), kind, direct, image.desc, weight,
          pieces.has_bias() ? describe(dtype(), {channels}, Tag::a) : Desc(), output.desc, stride,
          gaps, before, after, with_user_scratchpad(), true);
    };
    const auto primitive = [&](const Desc& weight) -> dnnl::primitive_desc_base {
      if (is(ops::conv2d)) return forward(dnnl::prop_kind::forward_inference, weight);
      const auto hint = forward(dnnl::prop_kind::forward_training,
                                Desc(weight.get_dims(), image.desc.get_data_type(), Tag::any));
      const auto backward = [&]<class Gradient>(const Gradient& /*kind*/) {
        return typename Gradient::primitive_desc(engine(), direct, image.desc, weight, output.desc,
                                                 stride, gaps, before, after, hint,
                                                 with_user_scratchpad(), true);
      };
      if (is_reversed) return backward(dnnl::convolution_backward_data());
      return backward(dnnl::convolution_backward_weights());
    };
    return pieces.add(panel, is_reversed ? output : image, is_reversed ? image : output, primitive,
                      {before[0], after[0]});
  }

  const KernelRequest* request_;
  Window window_;
  int64_t groups_;
  Shape image_, output_;
  Spec weight_;
};

KernelPtr convolution(const KernelRequest& request) {
  const Spec& first = request.inputs[0];
  const Spec& second = request.inputs[1];
  const Spec& result = request.outputs[0];
  if (&request.op == &ops::conv2d) return Convolution(request, first, second, result).prepare();
  if (&request.op == &ops::conv2d_weight_gradient)
    return Convolution(request, first, result, second).prepare();
  return Convolution(request, result, second, first).prepare();
}

// oneDNN 3.13 gathers the pixels of a strided 1x1 convolution into a scratchpad that can be too
// small. So it is given a dense image of those pixels, in the workspace, and a stride of 1.
class Subsampled final : public Kernel {
 public:
  explicit Subsampled(const KernelRequest& request)
      : writes_image_(&request.op == &ops::conv2d_input_gradient),
        image_((writes_image_ ? request.outputs : request.inputs)[0]),
        stride_(request.attrs.as<ConvAttrs>().window.stride),
        kept_(ceil_div(image_.shape()[2], stride_.height),
              ceil_div(image_.shape()[3], stride_.width)),
        pixel_bytes_(image_.shape()[1] * size_of(image_.dtype())),
        parts_(useful_parts(request.threads, image_.numel())),
        epilogue_(request, Epilogue::InRegisters::bias) {
    if (writes_image_ && epilogue_.has_bias()) return;
    const int64_t channels = image_.shape()[1];
    const Spec dense(image_.dtype(), {image_.shape()[0], channels, kept_.height, kept_.width},
                     {kept_.height * kept_.width * channels, 1, kept_.width * channels, channels});
    std::vector inputs(request.inputs.begin(),
                       writes_image_ ? request.inputs.begin() + 2 : request.inputs.end());
    Spec output = request.outputs[0];
    (writes_image_ ? output : inputs[0]) = dense;
    Attrs attrs = Attrs::of(ConvAttrs{{1, 1, 0, 1}, request.attrs.as<ConvAttrs>().groups, kept_});
    if (!writes_image_) attrs.payload = request.attrs.payload;
    inner_ =
        convolution({request.op, inputs, {&output, 1}, attrs, request.threads, request.settings});
    if (!inner_) return;
    inputs_ = inputs.size();
    packing = inner_->packing;
    workspace_bytes = round_up(inner_->workspace_bytes, 64) + dense.bytes();
  }

  bool is_ready() const { return inner_ != nullptr; }

  void run(const Buffers& buffers) const override {
    void* dense = buffers.workspace + round_up(inner_->workspace_bytes, 64);
    if (writes_image_) inner_->run({buffers.inputs, &dense, buffers.workspace});
    parallel_each(parts_, image_.shape()[0] * image_.shape()[2],
                  [&](int64_t row) { move_row(buffers, static_cast<std::byte*>(dense), row); });
    if (writes_image_) return;
    std::array<const void*, detail::max_fused_inputs> inputs;
    std::copy_n(buffers.inputs, inputs_, inputs.begin());
    inputs[0] = dense;
    inner_->run({inputs.data(), buffers.outputs, buffers.workspace});
  }

 private:
  // Between a row of the image and that of `dense`, if it has one.
  void move_row(const Buffers& buffers, std::byte* dense, int64_t row) const {
    const int64_t y = row % image_.shape()[2];
    const int64_t row_bytes = image_.shape()[3] * pixel_bytes_;
    if (writes_image_) std::memset(buffers.out<std::byte>() + (row * row_bytes), 0, row_bytes);
    dense += ((row / image_.shape()[2] * kept_.height) + (y / stride_.height)) * kept_.width *
             pixel_bytes_;
    for (int64_t x = 0; x < kept_.width && y % stride_.height == 0; ++x, dense += pixel_bytes_) {
      const int64_t offset = (row * row_bytes) + (x * stride_.width * pixel_bytes_);
      writes_image_ ? std::memcpy(buffers.out<std::byte>() + offset, dense, pixel_bytes_)
                    : std::memcpy(dense, buffers.in<std::byte>(0) + offset, pixel_bytes_);
    }
    const int64_t elements = row_bytes / size_of(image_.dtype());
    if (writes_image_) epilogue_.finish(buffers, {row * elements, elements});
  }

  bool writes_image_;
  Spec image_;
  Size2d stride_, kept_;
  int64_t pixel_bytes_;
  int parts_;
  Epilogue epilogue_;  // Of the input's gradient, which must wait for the whole image.
  size_t inputs_ = 0;
  KernelPtr inner_;
};

KernelPtr product(const KernelRequest& request) {
  if (&request.op == &ops::matmul) return matmul(request);
  const Window window = request.attrs.as<ConvAttrs>().window;
  if (window.size.height * window.size.width != 1 ||
      window.stride.height * window.stride.width == 1)
    return convolution(request);
  if (!window.is_unpadded()) return nullptr;
  auto kernel = std::make_unique<Subsampled>(request);
  return kernel->is_ready() ? std::move(kernel) : nullptr;
}

}  // namespace
}  // namespace onednn

KernelPtr prepare_with_onednn(const KernelRequest& request) try {
  const Spec& result = request.outputs[0];
  const int64_t multiplies =
      request.op.flops({request.op, request.inputs, request.attrs}, result) / 2;
  const bool may_widen = result.dtype() != f32 && request.settings.library != KernelLibrary::onednn;
  if (compute_dtype(result.dtype()) != f32 || request.inputs[0].numel() == 0 ||
      multiplies < (may_widen ? onednn::least_multiplies : 1))
    return nullptr;
  const onednn::OneThread one_thread;
  // oneDNN takes locks as it generates code, which a forked child must not inherit.
  const std::scoped_lock no_fork(detail::mutex_across_forks<onednn::Primitive>());
  return onednn::product(request);
} catch (const dnnl::error&) {
  return nullptr;  // It refuses these sizes, so our own kernel takes them.
}

}  // namespace tandem::cpu_backend
