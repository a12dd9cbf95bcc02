// f32 matmuls and convolutions through oneDNN. Scratchpads are the kernel's workspace, so one
// primitive serves any number of threads at once.
#include <dnnl.hpp>
#include <omp.h>

#include "tandem/ops/conv.h"
#include "tandem/ops/cpu/gemm.h"
#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/internal/attributes.h"
#include "tandem/ops/matmul.h"
#include "tandem/runtime/internal/hash.h"
#include "tandem/runtime/internal/rounding.h"

namespace tandem::cpu_backend {
namespace {

using Desc = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;
using Arguments = std::unordered_map<int, dnnl::memory>;

const dnnl::engine& engine() {
  static const auto* const cpu = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *cpu;
}

// oneDNN reads OpenMP's thread count, which belongs to the host, so it is set only for a moment.
class ThreadScope {
 public:
  explicit ThreadScope(int threads) : before_(omp_get_max_threads()) {
    omp_set_num_threads(threads);
  }
  ~ThreadScope() { omp_set_num_threads(before_); }
  ThreadScope(const ThreadScope&) = delete;
  ThreadScope& operator=(const ThreadScope&) = delete;

 private:
  int before_;
};

Desc describe(const Shape& shape, Tag tag) {
  return {dnnl::memory::dims(shape.begin(), shape.end()), dnnl::memory::data_type::f32, tag};
}

dnnl::memory at(const Desc& desc, const void* data) {
  return {desc, engine(), const_cast<void*>(data)};
}

// A primitive, with its scratchpad and thread count.
class Primitive {
 public:
  explicit Primitive(const dnnl::primitive_desc_base& desc)
      : primitive_(desc.get()),
        scratchpad_(desc.scratchpad_desc()),
        threads_(omp_get_max_threads()) {}

  int64_t workspace_bytes() const {
    return round_up(static_cast<int64_t>(scratchpad_.get_size()), 64);
  }

  void run(Arguments arguments, std::byte* workspace) const {
    const ThreadScope scope(threads_);
    if (workspace_bytes() != 0) arguments.emplace(DNNL_ARG_SCRATCHPAD, at(scratchpad_, workspace));
    primitive_.execute(dnnl::stream(engine()), arguments);
  }

 private:
  dnnl::primitive primitive_;
  Desc scratchpad_;
  int threads_;
};

dnnl::primitive_attr with_user_scratchpad() {
  dnnl::primitive_attr attr;
  attr.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attr;
}

KernelPtr reorder(const Desc& from, const Desc& to) {
  const Primitive primitive(
      dnnl::reorder::primitive_desc(engine(), from, engine(), to, with_user_scratchpad()));
  return make_kernel(
      [=](const Buffers& buffers) {
        primitive.run({{DNNL_ARG_FROM, at(from, buffers.inputs[0])},
                       {DNNL_ARG_TO, at(to, buffers.outputs[0])}},
                      buffers.workspace);
      },
      primitive.workspace_bytes());
}

// oneDNN's reference code is far slower than our GEMM core.
bool is_tuned(const dnnl::primitive_desc_base& desc) {
  return desc && std::string_view(desc.impl_info_str()).find("ref") == std::string_view::npos;
}

// The steps after the bias run as a pass of their own: oneDNN's ReLU turns NaN into 0, and its
// input gradient takes no post-ops.
void finish(Finish<float> steps, float* output, int64_t count, int threads) {
  steps.bias = nullptr;
  parallel_for(useful_parts(threads, count), count, [&](int64_t begin, int64_t end, int) {
    finish_in_place(steps, output, {begin, end - begin});
  });
}

struct Slot {
  int argument;
  Desc desc;
};

KernelPtr contraction(const KernelRequest& request, const dnnl::primitive_desc_base& desc,
                      const Slot& source, const Desc& plain_weight, const Desc& bias,
                      const Slot& target) {
  if (!is_tuned(desc)) return nullptr;
  const Primitive primitive(desc);
  const Desc weight = desc.weights_desc(0);
  const auto body = [=, flags = request.attrs[0], count = request.outputs[0].numel(),
                     threads = request.threads](const Buffers& buffers) {
    const auto steps = Finish<float>::of(flags, buffers);
    Arguments arguments{{source.argument, at(source.desc, buffers.inputs[0])},
                        {DNNL_ARG_WEIGHTS, at(weight, buffers.inputs[1])},
                        {target.argument, at(target.desc, buffers.outputs[0])}};
    if (steps.bias != nullptr) arguments.emplace(DNNL_ARG_BIAS, at(bias, steps.bias));
    primitive.run(std::move(arguments), buffers.workspace);
    if (flags > Epilogue::bias) finish(steps, buffers.out<float>(), count, threads);
  };
  KernelPtr kernel = make_kernel(body, primitive.workspace_bytes());
  if (weight != plain_weight) {
    uint64_t layout = detail::hash_mix(request.inputs[1].hash(), weight.get_size());
    for (const auto& words : {weight.get_dims(), weight.get_strides(), weight.get_inner_blks(),
                              weight.get_inner_idxs()}) {
      for (const int64_t word : words) layout = detail::hash_mix(layout, word);
    }
    kernel->packing = {1, static_cast<int64_t>(weight.get_size()), layout,
                       reorder(plain_weight, weight)};
  }
  return kernel;
}

bool has_bias(const KernelRequest& request) { return (request.attrs[0] & Epilogue::bias) != 0; }

KernelPtr matmul(const KernelRequest& request) {
  const Spec& a = request.inputs[0];
  const Spec& b = request.inputs[1];
  if (a.rank() != 2 || b.rank() != 2 || !a.is_dense() || !b.is_dense()) return nullptr;
  const auto plain = [](const Spec& matrix) {
    return describe(matrix.shape(), matrix.is_row_major() ? Tag::ab : Tag::ba);
  };
  const Desc bias = has_bias(request) ? describe({1, b.shape()[1]}, Tag::ab) : Desc();
  const Desc output = plain(request.outputs[0]);
  const dnnl::matmul::primitive_desc desc(engine(), plain(a), describe(b.shape(), Tag::any), bias,
                                          output, with_user_scratchpad(), true);
  return contraction(request, desc, {DNNL_ARG_SRC, plain(a)}, plain(b), bias,
                     {DNNL_ARG_DST, output});
}

// The three convolution ops, described from the forward pass's tensors.
class Convolution {
 public:
  Convolution(const KernelRequest& request, const Spec& image, const Spec& weight,
              const Spec& output)
      : request_(&request),
        image_(describe(image.shape(), Tag::nhwc)),
        output_(describe(output.shape(), Tag::nhwc)) {
    const auto attrs = request.attrs.as<ConvAttrs>();
    const Window& window = attrs.window;
    Shape shape = weight.shape();
    if (attrs.groups > 1) {
      shape[0] /= attrs.groups;
      shape.insert(0, attrs.groups);
    }
    plain_weight_ = describe(shape, attrs.groups > 1 ? Tag::goihw : Tag::oihw);
    any_weight_ = describe(shape, Tag::any);
    if (has_bias(request)) bias_ = describe({output.shape()[1]}, Tag::a);
    stride_ = {window.stride.height, window.stride.width};
    dilation_ = {window.dilation.height - 1, window.dilation.width - 1};  // oneDNN counts the gaps.
    before_ = {window.padding.top, window.padding.left};
    after_ = {window.padding.bottom, window.padding.right};
  }

  KernelPtr forward() const {
    return contraction(*request_, forward_desc(dnnl::prop_kind::forward_inference),
                       {DNNL_ARG_SRC, image_}, plain_weight_, bias_, {DNNL_ARG_DST, output_});
  }

  KernelPtr input_gradient() const {
    if (has_bias(*request_)) return nullptr;
    const dnnl::convolution_backward_data::primitive_desc desc(
        engine(), direct, image_, any_weight_, output_, stride_, dilation_, before_, after_,
        forward_desc(), with_user_scratchpad(), true);
    return contraction(*request_, desc, {DNNL_ARG_DIFF_DST, output_}, plain_weight_, {},
                       {DNNL_ARG_DIFF_SRC, image_});
  }

  KernelPtr weight_gradient() const {
    const dnnl::convolution_backward_weights::primitive_desc desc(
        engine(), direct, image_, any_weight_, output_, stride_, dilation_, before_, after_,
        forward_desc(), with_user_scratchpad(), true);
    if (!is_tuned(desc)) return nullptr;
    const Primitive primitive(desc);
    const Desc blocked = desc.diff_weights_desc();
    const std::shared_ptr<const Kernel> unblock = reorder(blocked, plain_weight_);
    const int64_t scratch_bytes =
        std::max(primitive.workspace_bytes(), round_up(unblock->workspace_bytes, 64));
    const auto body = [=, image = image_, output = output_](const Buffers& buffers) {
      const void* result = buffers.workspace + scratch_bytes;
      primitive.run({{DNNL_ARG_SRC, at(image, buffers.inputs[0])},
                     {DNNL_ARG_DIFF_DST, at(output, buffers.inputs[1])},
                     {DNNL_ARG_DIFF_WEIGHTS, at(blocked, result)}},
                    buffers.workspace);
      unblock->run({&result, buffers.outputs, buffers.workspace});
    };
    return make_kernel(body, scratch_bytes + static_cast<int64_t>(blocked.get_size()));
  }

 private:
  static constexpr dnnl::algorithm direct = dnnl::algorithm::convolution_direct;

  dnnl::convolution_forward::primitive_desc forward_desc(
      dnnl::prop_kind kind = dnnl::prop_kind::forward_training) const {
    return {engine(), kind,    direct,    image_,  any_weight_, bias_,
            output_,  stride_, dilation_, before_, after_,      with_user_scratchpad()};
  }

  const KernelRequest* request_;
  Desc image_, output_, plain_weight_, any_weight_, bias_;
  dnnl::memory::dims stride_, dilation_, before_, after_;
};

}  // namespace

KernelPtr prepare_with_onednn(const KernelRequest& request) try {
  const Spec& first = request.inputs[0];
  const Spec& second = request.inputs[1];
  const Spec& result = request.outputs[0];
  if (result.dtype() != f32 || first.numel() == 0 || second.numel() == 0) return nullptr;
  const ThreadScope scope(request.threads);
  if (&request.op == &ops::matmul) return matmul(request);
  if (&request.op == &ops::conv2d_weight_gradient)
    return Convolution(request, first, result, second).weight_gradient();
  if (!second.is_row_major()) return nullptr;
  if (&request.op == &ops::conv2d) return Convolution(request, first, second, result).forward();
  return Convolution(request, result, second, first).input_gradient();
} catch (const dnnl::error&) {
  return nullptr;  // It refuses these sizes, so our own kernel takes them.
}

}  // namespace tandem::cpu_backend
