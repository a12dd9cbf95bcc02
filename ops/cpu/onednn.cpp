// f32 matmuls and convolutions through oneDNN. Its own threads would be a second pool, and its
// results are wrong when OpenMP grants fewer than a primitive was made for. So a product is cut
// into pieces for our threads, each a primitive for one thread, with its scratchpad in the
// workspace.
#include <dnnl.hpp>
#include <omp.h>

#include "tandem/ops/conv.h"
#include "tandem/ops/cpu/gemm/gemm.h"
#include "tandem/ops/matmul.h"
#include "tandem/runtime/internal/threads.h"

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
class OneThread {
 public:
  OneThread() : before_(omp_get_max_threads()) { omp_set_num_threads(1); }
  ~OneThread() { omp_set_num_threads(before_); }
  OneThread(const OneThread&) = delete;
  OneThread& operator=(const OneThread&) = delete;

 private:
  int before_;
};

Desc describe(const Shape& shape, Tag tag) {
  return {dnnl::memory::dims(shape.begin(), shape.end()), dnnl::memory::data_type::f32, tag};
}

dnnl::memory at(const Desc& desc, const void* data) {
  return {desc, engine(), const_cast<void*>(data)};
}

// A primitive, with its scratchpad.
class Primitive {
 public:
  explicit Primitive(const dnnl::primitive_desc_base& desc)
      : primitive_(desc.get()), scratchpad_(desc.scratchpad_desc()) {}

  int64_t workspace_bytes() const {
    return round_up(static_cast<int64_t>(scratchpad_.get_size()), 64);
  }

  void run(Arguments arguments, std::byte* workspace) const {
    const OneThread one_thread;
    if (workspace_bytes() != 0) arguments.emplace(DNNL_ARG_SCRATCHPAD, at(scratchpad_, workspace));
    primitive_.execute(dnnl::stream(engine()), arguments);
  }

 private:
  dnnl::primitive primitive_;
  Desc scratchpad_;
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

// Consecutive elements of an operand.
struct Slice {
  int argument;
  Desc desc;
  int64_t first;

  std::pair<int, dnnl::memory> of(const void* whole) const {
    return {argument, at(desc, static_cast<const float*>(whole) + first)};
  }
};

struct Piece {
  Primitive primitive;
  Slice source, target;  // A weight's gradient reads both.
};

// oneDNN gets only the bias: its ReLU turns NaN into 0, and its input gradient takes no post-ops.
Epilogue epilogue_of(const KernelRequest& request) {
  return Epilogue(request, Epilogue::InRegisters::bias);
}

// The pieces of one product. They share a layout of the weight, which the first one chooses.
class Pieces {
 public:
  explicit Pieces(const Desc& any_weight) : weight_(any_weight) {}

  bool add(const dnnl::primitive_desc_base& desc, const Slice& source, const Slice& target) {
    if (!is_tuned(desc)) return false;
    weight_ = desc.weights_desc(0).is_zero() ? desc.diff_weights_desc(0) : desc.weights_desc(0);
    pieces_.push_back({Primitive(desc), source, target});
    scratch_bytes_ = std::max(scratch_bytes_, pieces_.back().primitive.workspace_bytes());
    return true;
  }

  const Desc& weight() const { return weight_; }

  KernelPtr contraction(const KernelRequest& request, const Desc& plain_weight,
                        const Desc& bias) const {
    KernelPtr kernel =
        make_kernel([*this, bias, epilogue = epilogue_of(request)](
                        const Buffers& buffers) { contract(buffers, epilogue, bias); },
                    count() * scratch_bytes_);
    if (weight_ != plain_weight) {
      const Key layout('o', request.inputs[1], weight_.get_size(), weight_.get_dims(),
                       weight_.get_strides(), weight_.get_inner_blks(), weight_.get_inner_idxs());
      kernel->packing = {1, static_cast<int64_t>(weight_.get_size()), layout,
                         reorder(plain_weight, weight_)};
    }
    return kernel;
  }

  KernelPtr weight_gradient(const Desc& plain_weight) const {
    const std::shared_ptr<const Kernel> unblock = reorder(weight_, plain_weight);
    const int64_t scratch_bytes = std::max(count() * scratch_bytes_, unblock->workspace_bytes);
    const auto body = [*this, unblock, scratch_bytes](const Buffers& buffers) {
      auto* const partials = reinterpret_cast<float*>(buffers.workspace + scratch_bytes);
      sum_weight_gradients(buffers, partials);
      const void* sum = partials;
      unblock->run({&sum, buffers.outputs, buffers.workspace});
    };
    return make_kernel(body, scratch_bytes + (count() * weight_pitch() * int64_t{sizeof(float)}));
  }

 private:
  int count() const { return static_cast<int>(pieces_.size()); }
  int64_t weight_elements() const {
    return static_cast<int64_t>(weight_.get_size() / sizeof(float));
  }
  int64_t weight_pitch() const { return round_up(weight_elements(), 16); }

  void contract(const Buffers& buffers, const Epilogue& epilogue, const Desc& bias) const {
    parallel_for(count(), count(), [&](int64_t index, int64_t, int) {
      const auto& [primitive, source, target] = pieces_[index];
      Arguments arguments{source.of(buffers.inputs[0]),
                          target.of(buffers.outputs[0]),
                          {DNNL_ARG_WEIGHTS, at(weight_, buffers.inputs[1])}};
      if (epilogue.has_bias())
        arguments.emplace(DNNL_ARG_BIAS, at(bias, epilogue.in_registers<float>(buffers).bias));
      primitive.run(std::move(arguments), buffers.workspace + (index * scratch_bytes_));
      const auto elements = static_cast<int64_t>(target.desc.get_size() / sizeof(float));
      epilogue.finish(buffers, {target.first, elements});
    });
  }

  // Leaves the sum in the first of `partials`.
  void sum_weight_gradients(const Buffers& buffers, float* partials) const {
    const int64_t pitch = weight_pitch();
    parallel_for(count(), count(), [&](int64_t index, int64_t, int) {
      const auto& [primitive, source, target] = pieces_[index];
      primitive.run({source.of(buffers.inputs[0]),
                     target.of(buffers.inputs[1]),
                     {DNNL_ARG_DIFF_WEIGHTS, at(weight_, partials + (index * pitch))}},
                    buffers.workspace + (index * scratch_bytes_));
    });
    parallel_for(useful_parts(count(), count() * pitch), weight_elements(),
                 [&](int64_t begin, int64_t end, int) {
                   for (int64_t index = 1; index < count(); ++index) {
                     for (int64_t i = begin; i < end; ++i)
                       partials[i] += partials[(index * pitch) + i];
                   }
                 });
  }

  Desc weight_;
  std::vector<Piece> pieces_;
  int64_t scratch_bytes_ = 0;
};

int64_t pieces_wanted(const KernelRequest& request) {
  const int64_t flops =
      request.op.flops({request.op, request.inputs, request.attrs}, request.outputs[0]);
  return parts_for_product(request.threads, static_cast<double>(flops) / 2);
}

KernelPtr matmul(const KernelRequest& request) {
  const Spec& a = request.inputs[0];
  const Spec& b = request.inputs[1];
  if (a.rank() != 2 || b.rank() != 2 || !a.is_dense() || !b.is_dense()) return nullptr;
  const int64_t rows = a.shape()[0];
  const int64_t depth = a.shape()[1];
  const int64_t columns = b.shape()[1];
  const dnnl::memory::dims strides =
      a.is_row_major() ? dnnl::memory::dims{depth, 1} : dnnl::memory::dims{1, rows};
  const Desc bias = epilogue_of(request).has_bias() ? describe({1, columns}, Tag::ab) : Desc();
  Pieces pieces(describe(b.shape(), Tag::any));
  const int64_t count = std::min(pieces_wanted(request), rows);
  for (int64_t index = 0; index < count; ++index) {
    const auto [first, size] = piece_of(rows, count, index);
    const Desc source({size, depth}, dnnl::memory::data_type::f32, strides);
    const Desc target = describe({size, columns}, Tag::ab);
    if (!pieces.add(dnnl::matmul::primitive_desc(engine(), source, pieces.weight(), bias, target,
                                                 with_user_scratchpad(), true),
                    {DNNL_ARG_SRC, source, first * strides[0]},
                    {DNNL_ARG_DST, target, first * columns}))
      return nullptr;
  }
  return pieces.contraction(request, describe(b.shape(), b.is_row_major() ? Tag::ab : Tag::ba),
                            bias);
}

// The three convolution ops, described from the forward pass's tensors.
class Convolution {
 public:
  Convolution(const KernelRequest& request, const Spec& image, const Spec& weight,
              const Spec& output)
      : request_(&request),
        window_(request.attrs.as<ConvAttrs>().window),
        image_(image.shape()),
        output_(output.shape()) {
    const int64_t groups = request.attrs.as<ConvAttrs>().groups;
    Shape shape = weight.shape();
    if (groups > 1) {
      shape[0] /= groups;
      shape.insert(0, groups);
    }
    plain_weight_ = describe(shape, groups > 1 ? Tag::goihw : Tag::oihw);
    any_weight_ = describe(shape, Tag::any);
    if (epilogue_of(request).has_bias()) bias_ = describe({output_[1]}, Tag::a);
  }

  KernelPtr prepare() const {
    // For these, oneDNN 3.13 gathers the pixels into a scratchpad that can be too small.
    if (window_.size.height * window_.size.width == 1 &&
        window_.stride.height * window_.stride.width != 1)
      return nullptr;
    if (is(ops::conv2d_input_gradient) && !bias_.is_zero()) return nullptr;
    Pieces pieces(any_weight_);
    for (const Region& region : regions()) {
      if (!add(region, pieces)) return nullptr;
    }
    return is(ops::conv2d_weight_gradient) ? pieces.weight_gradient(plain_weight_)
                                           : pieces.contraction(*request_, plain_weight_, bias_);
  }

 private:
  // Whole images, or some rows of one. Either way it is consecutive in memory.
  struct Region {
    Range images, image_rows, output_rows;
  };

  bool is(const Op& op) const { return &request_->op == &op; }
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
  std::vector<Region> regions() const {
    const int64_t wanted = pieces_wanted(*request_);
    const bool has_gaps = window_.stride.height > reach() ||
                          std::max(window_.padding.top, window_.padding.bottom) >= reach();
    const int64_t bands =
        has_gaps ? 1 : std::min({wanted / image_[0], image_[2] / reach(), output_[2]});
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

  static Slice slice_of(int argument, const Shape& whole, Range images, Range rows) {
    return {argument, describe({images.size, whole[1], rows.size, whole[3]}, Tag::nhwc),
            ((images.begin * whole[2]) + rows.begin) * whole[3] * whole[1]};
  }

  bool add(const Region& region, Pieces& pieces) const {
    constexpr auto direct = dnnl::algorithm::convolution_direct;
    const auto& [images, image_rows, output_rows] = region;
    if (image_rows.size <= 0 || output_rows.size <= 0) return false;
    const Slice image = slice_of(is(ops::conv2d_input_gradient) ? DNNL_ARG_DIFF_SRC : DNNL_ARG_SRC,
                                 image_, images, image_rows);
    const Slice output =
        slice_of(is(ops::conv2d) ? DNNL_ARG_DST : DNNL_ARG_DIFF_DST, output_, images, output_rows);
    const int64_t end = top_of(output_rows.begin + output_rows.size - 1) + reach();
    const dnnl::memory::dims before{image_rows.begin - top_of(output_rows.begin),
                                    window_.padding.left};
    const dnnl::memory::dims after{std::max<int64_t>(end - image_rows.begin - image_rows.size, 0),
                                   window_.padding.right};
    const dnnl::memory::dims stride{window_.stride.height, window_.stride.width};
    const dnnl::memory::dims gaps{window_.dilation.height - 1, window_.dilation.width - 1};
    const auto forward = [&](dnnl::prop_kind kind, const Desc& weight) {
      return dnnl::convolution_forward::primitive_desc(engine(), kind, direct, image.desc, weight,
                                                       bias_, output.desc, stride, gaps, before,
                                                       after, with_user_scratchpad());
    };
    if (is(ops::conv2d))
      return pieces.add(forward(dnnl::prop_kind::forward_inference, pieces.weight()), image,
                        output);
    const auto backward = [&]<class Gradient>(const Gradient& /*kind*/) {
      return typename Gradient::primitive_desc(
          engine(), direct, image.desc, pieces.weight(), output.desc, stride, gaps, before, after,
          forward(dnnl::prop_kind::forward_training, any_weight_), with_user_scratchpad(), true);
    };
    return is(ops::conv2d_input_gradient)
               ? pieces.add(backward(dnnl::convolution_backward_data()), output, image)
               : pieces.add(backward(dnnl::convolution_backward_weights()), image, output);
  }

  const KernelRequest* request_;
  Window window_;
  Shape image_, output_;
  Desc plain_weight_, any_weight_, bias_;
};

}  // namespace

KernelPtr prepare_with_onednn(const KernelRequest& request) try {
  const Spec& first = request.inputs[0];
  const Spec& second = request.inputs[1];
  const Spec& result = request.outputs[0];
  if (result.dtype() != f32 || first.numel() == 0 || second.numel() == 0) return nullptr;
  const OneThread one_thread;
  // oneDNN takes locks as it generates code, which a forked child must not inherit.
  const std::scoped_lock no_fork(detail::mutex_across_forks<Primitive>());
  if (&request.op == &ops::matmul) return matmul(request);
  if (&request.op == &ops::conv2d_weight_gradient)
    return Convolution(request, first, result, second).prepare();
  if (!second.is_row_major()) return nullptr;
  if (&request.op == &ops::conv2d) return Convolution(request, first, second, result).prepare();
  return Convolution(request, result, second, first).prepare();
} catch (const dnnl::error&) {
  return nullptr;  // It refuses these sizes, so our own kernel takes them.
}

}  // namespace tandem::cpu_backend
