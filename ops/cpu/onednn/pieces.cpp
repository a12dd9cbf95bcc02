#include "tandem/ops/cpu/onednn/pieces.h"

#include <omp.h>

#include <cstring>

#include "tandem/ops/conv.h"
#include "tandem/ops/cpu/gemm/gemm.h"
#include "tandem/ops/cpu/onednn/instructions.h"
#include "tandem/ops/matmul.h"

namespace tandem::cpu_backend::onednn {
namespace {

using Type = dnnl::memory::data_type;

constexpr int64_t panel_unit = 32;  // In channels: two of AMX's tiles.

Type type_of(DType dtype) {
  return dtype == f32 ? Type::f32 : dtype == bf16 ? Type::bf16 : Type::f16;
}

int64_t bytes_of(const Desc& desc) { return static_cast<int64_t>(desc.get_size()); }

dnnl::memory at(const Desc& desc, const void* data, int64_t offset = 0) {
  return {desc, engine(), static_cast<std::byte*>(const_cast<void*>(data)) + offset};
}

Desc weight_of(const dnnl::primitive_desc_base& desc) {
  return desc.weights_desc(0).is_zero() ? desc.diff_weights_desc(0) : desc.weights_desc(0);
}

int parts_of(const KernelRequest& request) {
  const int64_t flops =
      request.op.flops({request.op, request.inputs, request.attrs}, request.outputs[0]);
  return parts_for_product(request.threads, static_cast<double>(flops) / 2);
}

// Copies of weights from one layout and dtype to another, which threads share out.
class Reorders {
 public:
  /// A large one is cut along the outermost axis of `blocked`, which is one of the two.
  void add(const Desc& from, int64_t from_offset, const Desc& to, int64_t to_offset,
           const Desc& blocked, int threads) {
    const Sizes sizes = blocked.get_dims();
    const Sizes strides = blocked.get_strides();
    const auto axis = std::ranges::max_element(strides) - strides.begin();
    int64_t unit = 1;
    const Sizes inner_axes = blocked.get_inner_idxs();
    for (size_t i = 0; i < inner_axes.size(); ++i)
      unit *= inner_axes[i] == axis ? blocked.get_inner_blks()[i] : 1;
    const int count = sizes == blocked.get_padded_dims()
                          ? useful_parts(threads, bytes_of(blocked) / 8, sizes[axis] / unit)
                          : 1;
    for (int index = 0; index < count; ++index) {
      Sizes own = sizes;
      Sizes corner(sizes.size());
      const Range range = piece_of(sizes[axis], count, index, unit);
      std::tie(corner[axis], own[axis]) = std::pair(range.begin, range.size);
      const Desc source = count == 1 ? from : from.submemory_desc(own, corner);
      const Desc target = count == 1 ? to : to.submemory_desc(own, corner);
      const Primitive primitive(dnnl::reorder::primitive_desc(engine(), source, engine(), target,
                                                              with_user_scratchpad()));
      moves_.push_back({primitive, source, target, from_offset, to_offset});
      scratch_bytes_ = std::max(scratch_bytes_, primitive.workspace_bytes());
    }
  }

  KernelPtr kernel(int threads) const {
    const int parts = std::min(threads, static_cast<int>(moves_.size()));
    const auto body = [*this, parts](const Buffers& buffers) {
      share_tasks(parts, std::ssize(moves_), [&](int64_t index, int part) {
        const Move& move = moves_[index];
        move.primitive.run({{DNNL_ARG_FROM, at(move.from, buffers.inputs[0], move.from_offset)},
                            {DNNL_ARG_TO, at(move.to, buffers.outputs[0], move.to_offset)}},
                           buffers.workspace + (part * scratch_bytes_));
      });
    };
    return make_kernel(body, parts * scratch_bytes_);
  }

 private:
  struct Move {
    Primitive primitive;
    Desc from, to;
    int64_t from_offset, to_offset;
  };

  std::vector<Move> moves_;
  int64_t scratch_bytes_ = 0;
};

}  // namespace

const dnnl::engine& engine() {
  static const auto* const cpu = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *cpu;
}

dnnl::primitive_attr with_user_scratchpad() {
  dnnl::primitive_attr attr;
  attr.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attr;
}

Desc describe(DType dtype, const Shape& shape, dnnl::memory::format_tag tag) {
  return {Sizes(shape.begin(), shape.end()), type_of(dtype), tag};
}

Desc describe(DType dtype, const Shape& shape, const Strides& strides) {
  return {Sizes(shape.begin(), shape.end()), type_of(dtype), Sizes(strides.begin(), strides.end())};
}

OneThread::OneThread() : before_(omp_get_max_threads()) { omp_set_num_threads(1); }
OneThread::~OneThread() { omp_set_num_threads(before_); }

int64_t Primitive::workspace_bytes() const { return round_up(bytes_of(scratchpad_), 64); }

void Primitive::run(std::unordered_map<int, dnnl::memory> arguments, std::byte* workspace) const {
  const OneThread one_thread;
  if (workspace_bytes() != 0) arguments.emplace(DNNL_ARG_SCRATCHPAD, at(scratchpad_, workspace));
  primitive_.execute(dnnl::stream(engine()), arguments);
}

// Each block reads all the weights, and each panel all the input. So of the cuts that keep the most
// threads busy, it takes the one that moves the fewest elements.
Cut::Cut(const KernelRequest& request, int64_t most_blocks, int64_t channels) {
  const int parts = parts_of(request);
  const int64_t weights = request.inputs[1].numel();
  const Spec& output = request.outputs[0];
  const auto cost_of = [&](int64_t across) {
    const int64_t down = std::min(parts / across, most_blocks);
    return std::pair(-down * across, (across * request.inputs[0].numel()) + (down * weights) +
                                         (across > 1 ? 2 * output.numel() : 0));
  };
  for (int64_t across = 2; across <= std::min<int64_t>(parts, channels / panel_unit); ++across) {
    if (cost_of(across) < cost_of(panels)) panels = across;
  }
  // A piece should still be in the cache when its epilogue runs.
  constexpr int64_t cached_bytes = 512 << 10;
  constexpr int64_t most_turns = 256;
  const int64_t turns = ceil_div(
      output.bytes(), parts * std::max(cached_bytes, weights / panels * size_of(output.dtype())));
  const bool is_summed = &request.op == &ops::conv2d_weight_gradient;
  blocks = std::min(parts / panels * (is_summed ? 1 : std::min(turns, most_turns)), most_blocks);
}

Range Cut::panel(int64_t channels, int64_t index) const {
  return piece_of(channels, panels, index, panel_unit);
}

// oneDNN gets only the bias: its ReLU turns NaN into 0, and its input gradient takes no post-ops.
Pieces::Pieces(const KernelRequest& request, int source_argument, int target_argument, bool packs)
    : dtype_(request.inputs[0].dtype()),
      layout_dtype_(&request.op == &ops::conv2d_weight_gradient ? f32 : dtype_),
      weight_(&request.op == &ops::conv2d_weight_gradient ? request.outputs[0] : request.inputs[1]),
      channels_(&request.op == &ops::matmul ? request.outputs[0].shape().back()
                                            : request.outputs[0].shape()[1]),
      parts_(parts_of(request)),
      threads_(useful_parts(request.threads, weight_.numel())),
      source_argument_(source_argument),
      target_argument_(target_argument),
      packs_(packs),
      is_grouped_(&request.op != &ops::matmul && request.attrs.as<ConvAttrs>().groups > 1),
      must_beat_widening_(dtype_ != f32 && request.settings.library != KernelLibrary::onednn),
      epilogue_(request, Epilogue::InRegisters::bias) {}

// oneDNN's reference code is far slower than our GEMM core.
bool Pieces::is_worth_running(const dnnl::primitive_desc_base& desc) const {
  if (!desc) return false;
  const std::string_view name = desc.impl_info_str();
  return must_beat_widening_ ? beats_widening(name, is_grouped_)
                             : name.find("ref") == std::string_view::npos;
}

// A layout that another piece has is taken if the same code can read it, to save a copy.
dnnl::primitive_desc_base Pieces::chosen(const Desc& plain, const Describe& describe) const {
  if (!packs_) return describe(plain);
  dnnl::primitive_desc_base best =
      describe({plain.get_dims(), type_of(layout_dtype_), dnnl::memory::format_tag::any});
  for (const Variant& other : variants_) {
    if (!best || other.weight == weight_of(best)) break;
    if (other.weight.get_dims() != plain.get_dims()) continue;
    dnnl::primitive_desc_base shared = describe(other.weight);
    if (shared && std::string_view(shared.impl_info_str()) == best.impl_info_str()) return shared;
  }
  return best;
}

int64_t Pieces::offset_of(const Slice& plain, const Desc& layout) {
  if (!packs_) return plain.first * size_of(dtype_);
  for (const Form& form : forms_) {
    if (form.plain.first == plain.first && form.layout == layout) return form.offset;
  }
  forms_.push_back({plain, layout, packed_bytes_});
  packed_bytes_ += round_up(bytes_of(layout), 64);
  return forms_.back().offset;
}

bool Pieces::add(const Panel& panel, const Slice& source, const Slice& target,
                 const Describe& describe, const Sizes& padding) {
  const auto [known, is_new] = known_.try_emplace(
      Key(source.desc.get_dims(), target.desc.get_dims(), padding), variants_.size());
  if (is_new) {
    const dnnl::primitive_desc_base desc = chosen(panel.weight.desc, describe);
    if (!is_worth_running(desc)) return false;
    variants_.push_back({Primitive(desc), source.desc, weight_of(desc),
                         has_bias() ? desc.weights_desc(1) : Desc(), target.desc});
    scratch_bytes_ = std::max(scratch_bytes_, variants_.back().primitive.workspace_bytes());
  }
  if (panel.channels.size != channels_)
    panel_bytes_ = std::max(panel_bytes_, round_up(bytes_of(target.desc), 64));
  pieces_.push_back({known->second, source.first * size_of(dtype_),
                     offset_of(panel.weight, variants_[known->second].weight),
                     target.first * size_of(dtype_), panel.channels});
  return true;
}

// oneDNN writes only dense images, so a panel's rows are copied into place.
void Pieces::place(const Piece& piece, const std::byte* product, const Buffers& buffers) const {
  const int64_t size = size_of(dtype_);
  const int64_t row_bytes = piece.channels.size * size;
  const int64_t rows = bytes_of(variants_[piece.variant].target) / row_bytes;
  std::array<int64_t, Epilogue::max_rows> offsets;
  for (int64_t first = 0; first < rows; first += std::ssize(offsets)) {
    const int64_t count = std::min(rows - first, std::ssize(offsets));
    for (int64_t i = 0; i < count; ++i, product += row_bytes) {
      offsets[i] = (piece.target_offset / size) + ((first + i) * channels_);
      std::memcpy(buffers.out<std::byte>() + ((offsets[i] + piece.channels.begin) * size), product,
                  row_bytes);
    }
    epilogue_.finish(buffers, std::span(offsets).first(count), piece.channels);
  }
}

void Pieces::run(const Piece& piece, const Buffers& buffers, std::byte* scratch) const {
  const auto& [primitive, source, weight, bias, target] = variants_[piece.variant];
  const int64_t size = size_of(dtype_);
  const bool is_whole = piece.channels.size == channels_;
  std::unordered_map<int, dnnl::memory> arguments{
      {source_argument_, at(source, buffers.inputs[0], piece.source_offset)},
      {DNNL_ARG_WEIGHTS, at(weight, buffers.inputs[1], piece.weight_offset)},
      {target_argument_, is_whole ? at(target, buffers.outputs[0], piece.target_offset)
                                  : at(target, scratch, scratch_bytes_)}};
  if (has_bias()) {
    arguments.emplace(DNNL_ARG_BIAS, at(bias, epilogue_.in_registers<uint8_t>(buffers).bias,
                                        piece.channels.begin * size));
  }
  primitive.run(std::move(arguments), scratch);
  is_whole ? epilogue_.finish(buffers, {piece.target_offset / size, bytes_of(target) / size})
           : place(piece, scratch + scratch_bytes_, buffers);
}

KernelPtr Pieces::contraction() const {
  const int parts = std::min(parts_, static_cast<int>(pieces_.size()));
  const int64_t pitch = scratch_bytes_ + panel_bytes_;
  const auto body = [*this, parts, pitch](const Buffers& buffers) {
    share_tasks(parts, std::ssize(pieces_), [&](int64_t index, int part) {
      run(pieces_[index], buffers, buffers.workspace + (part * pitch));
    });
  };
  KernelPtr kernel = make_kernel(body, parts * pitch);
  if (!packs_ || (forms_.size() == 1 && forms_[0].layout == forms_[0].plain.desc)) return kernel;
  Reorders packing;
  Key key('o', weight_, dtype_);
  for (const auto& [plain, layout, offset] : forms_) {
    packing.add(plain.desc, plain.first * size_of(weight_.dtype()), layout, offset, layout,
                static_cast<int>(ceil_div(threads_, std::ssize(forms_))));
    key = Key(key, plain.first, layout.get_size(), layout.get_dims(), layout.get_strides(),
              layout.get_inner_blks(), layout.get_inner_idxs());
  }
  kernel->packing = {1, packed_bytes_, key, packing.kernel(threads_)};
  return kernel;
}

KernelPtr Pieces::weight_gradient() const {
  if (forms_.size() != 1) return nullptr;
  const Desc& layout = forms_[0].layout;
  Reorders reorders;
  reorders.add(layout, 0, forms_[0].plain.desc, 0, layout, threads_);
  const SharedKernel unblock = reorders.kernel(threads_);
  const auto count = static_cast<int>(pieces_.size());
  const int64_t start = std::max(count * scratch_bytes_, unblock->workspace_bytes);
  const auto body = [*this, unblock, count, start](const Buffers& buffers) {
    auto* const sums = reinterpret_cast<float*>(buffers.workspace + start);
    const int64_t pitch = packed_bytes_ / int64_t{sizeof(float)};
    parallel_each(count, count, [&](int64_t index) {
      const Piece& piece = pieces_[index];
      const Variant& own = variants_[piece.variant];
      own.primitive.run({{source_argument_, at(own.source, buffers.inputs[0], piece.source_offset)},
                         {target_argument_, at(own.target, buffers.inputs[1], piece.target_offset)},
                         {DNNL_ARG_DIFF_WEIGHTS, at(own.weight, sums + (index * pitch))}},
                        buffers.workspace + (index * scratch_bytes_));
    });
    const int64_t elements = bytes_of(forms_[0].layout) / int64_t{sizeof(float)};
    parallel_for(useful_parts(count, count * pitch), elements,
                 [&](int64_t begin, int64_t end, int) {
                   for (int64_t index = 1; index < count; ++index) {
                     for (int64_t i = begin; i < end; ++i) sums[i] += sums[(index * pitch) + i];
                   }
                 });
    const void* sum = sums;
    unblock->run({&sum, buffers.outputs, buffers.workspace});
  };
  return make_kernel(body, start + (count * packed_bytes_));
}

}  // namespace tandem::cpu_backend::onednn
