// 16-bit matmuls and convolutions, emulated: the operands are widened into the workspace, the f32
// kernel runs, and its result is rounded once. A long matmul does that in pieces.
#include "tandem/ops/cpu/gemm/gemm.h"
#include "tandem/ops/matmul.h"

namespace tandem::cpu_backend {
namespace {

constexpr size_t max_operands = detail::max_fused_inputs + 1;

// Casts by way of `rounding`.
SharedKernel converter(const KernelRequest& like, const Spec& from, DType rounding,
                       const Spec& to) {
  detail::Program program =
      detail::Program::of(ops::cast, {&from, 1}, to.dense(rounding, to.shape()));
  if (rounding != to.dtype())
    program.outputs = {program.apply(ops::cast, program.outputs, to.dtype())};
  return prepare_program(program, {&from, 1}, like.threads);
}

Packing converting_first(const SharedKernel& widen, const Spec& wide, const Packing& packing,
                         const Key& source) {
  const int64_t offset = round_up(packing.kernel->workspace_bytes, 64);
  const auto body = [=, pack = packing.kernel](const Buffers& buffers) {
    void* widened = buffers.workspace + offset;
    convert(*widen, buffers.inputs[0], widened);
    pack->run({&widened, buffers.outputs, buffers.workspace});
  };
  return {packing.input, packing.bytes, Key('h', packing.layout, source),
          make_kernel(body, offset + wide.bytes())};
}

class WidenedKernel final : public Kernel {
 public:
  WidenedKernel(const KernelRequest& request, PrepareKernel prepare)
      : inputs_(request.inputs.size()) {
    // A contraction's weight is rounded to the dtype of its input.
    const auto rounding = [&](size_t i) {
      return request.inputs[request.op.traits.channel_axis && i == 1 ? 0 : i].dtype();
    };
    std::vector<Spec> wide;
    for (size_t i = 0; i < inputs_; ++i) {
      const Spec& input = request.inputs[i];
      const bool stays =
          (input.dtype() == rounding(i) && compute_dtype(rounding(i)) == rounding(i)) ||
          (i == 1 && reads_weight_in_place(request));
      wide.push_back(stays ? input : input.dense(f32, input.shape()));
      if (stays || input.numel() == 0) continue;
      widened_[i].kernel =
          converter(request, input, rounding(i) == input.dtype() ? f32 : rounding(i), wide[i]);
    }
    const Spec& output = request.outputs[0];
    wide.push_back(output.dense(f32, output.shape()));
    if (output.dtype() != f32)
      widened_[inputs_].kernel = converter(request, wide.back(), output.dtype(), output);
    inner_ = prepare({request.op, std::span(wide).first(inputs_), std::span(wide).last(1),
                      request.attrs, request.threads, request.settings});

    packing = inner_->packing;
    if (packing && widened_[packing->input].kernel) {
      const size_t i = packing->input;
      packing = converting_first(std::exchange(widened_[i].kernel, nullptr), wide[i], *packing,
                                 Key(request.inputs[i], rounding(i)));
    }
    workspace_bytes = inner_->workspace_bytes;
    for (size_t i = 0; i < wide.size(); ++i) {
      if (!widened_[i].kernel) continue;
      widened_[i].offset = round_up(workspace_bytes, 64);
      workspace_bytes = widened_[i].offset + wide[i].bytes();
    }
  }

  void run(const Buffers& buffers) const override {
    std::array<void*, max_operands> wide;
    for (size_t i = 0; i <= inputs_; ++i) {
      const auto& [kernel, offset] = widened_[i];
      void* own = i < inputs_ ? const_cast<void*>(buffers.inputs[i]) : buffers.outputs[0];
      wide[i] = kernel ? buffers.workspace + offset : own;
      if (kernel && i < inputs_) convert(*kernel, own, wide[i]);
    }
    inner_->run({wide.data(), wide.data() + inputs_, buffers.workspace});
    if (const SharedKernel& kernel = widened_[inputs_].kernel)
      convert(*kernel, wide[inputs_], buffers.outputs[0]);
  }

 private:
  // An operand that the f32 kernel sees in the workspace.
  struct Widened {
    SharedKernel kernel;
    int64_t offset = 0;
  };

  size_t inputs_;
  std::array<Widened, max_operands> widened_;  // The inputs, then the output.
  KernelPtr inner_;
};

// About as much as one piece of a long matmul widens.
constexpr int64_t piece_bytes = 4 << 20;

KernelPtr piece_kernel(const KernelRequest& whole, PrepareKernel prepare,
                       std::span<const Spec> inputs, const Spec& output) {
  return std::make_unique<WidenedKernel>(
      KernelRequest{whole.op, inputs, {&output, 1}, whole.attrs, whole.threads, whole.settings},
      prepare);
}

Spec shortened(const Spec& x, int axis, int64_t size) {
  Shape shape = x.shape();
  shape[axis] = size;
  return {x.dtype(), shape, x.strides(), x.device()};
}

// The address of item `index` along `axis`, less that of the first.
int64_t byte_offset(const Spec& x, int axis, int64_t index) {
  return index * x.strides()[axis] * size_of(x.dtype());
}

// A product of matrices, in even pieces of its rows. The last may repeat a few.
KernelPtr by_rows(const KernelRequest& request, PrepareKernel prepare, int64_t pieces) {
  const Spec& output = request.outputs[0];
  const int64_t length = ceil_div(output.shape()[0], pieces);
  std::vector<Spec> inputs(request.inputs.begin(), request.inputs.end());
  std::vector<int64_t> pitches(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (i == 1 || inputs[i].rank() != 2 || inputs[i].shape()[0] == 1) continue;
    pitches[i] = byte_offset(inputs[i], 0, 1);
    inputs[i] = shortened(inputs[i], 0, length);
  }
  const SharedKernel piece = piece_kernel(request, prepare, inputs, shortened(output, 0, length));
  const auto body = [=](const Buffers& buffers) {
    for (int64_t index = 0; index < pieces; ++index) {
      const int64_t row = std::min(index * length, output.shape()[0] - length);
      std::array<const void*, max_operands> own;
      for (size_t i = 0; i < pitches.size(); ++i)
        own[i] = buffers.in<std::byte>(i) + (row * pitches[i]);
      void* target = buffers.out<std::byte>() + byte_offset(output, 0, row);
      piece->run({own.data(), &target, buffers.workspace});
    }
  };
  KernelPtr kernel = make_kernel(body, piece->workspace_bytes);
  kernel->packing = piece->packing;
  return kernel;
}

// A product of matrices with no epilogue, as the sum of the f32 products of pieces of its depth.
class ByDepth final : public Kernel {
 public:
  ByDepth(const KernelRequest& request, PrepareKernel prepare, int64_t length)
      : a_(request.inputs[0]),
        b_(request.inputs[1]),
        length_(length),
        sums_(f32, request.outputs[0].shape()),
        narrow_(converter(request, sums_, request.outputs[0].dtype(), request.outputs[0])),
        sums_pitch_(round_up(sums_.bytes(), 64)) {
    int64_t packed_bytes = 0;
    int64_t own_bytes = 0;
    for (const int64_t depth : {length, ((b_.shape()[0] - 1) % length) + 1}) {
      const std::array inputs{shortened(a_, 1, depth), shortened(b_, 0, depth)};
      const Kernel& piece = *pieces_.emplace_back(piece_kernel(request, prepare, inputs, sums_));
      own_bytes = std::max(own_bytes, piece.workspace_bytes);
      if (!piece.packing) continue;
      own_bytes = std::max(own_bytes, piece.packing->kernel->workspace_bytes);
      packed_bytes = std::max(packed_bytes, piece.packing->bytes);
    }
    scratch_offset_ = (2 * sums_pitch_) + round_up(packed_bytes, 64);
    workspace_bytes = scratch_offset_ + own_bytes;
  }

  void run(const Buffers& buffers) const override {
    auto* totals = reinterpret_cast<float*>(buffers.workspace);
    void* sums = buffers.workspace + sums_pitch_;
    void* packed = buffers.workspace + (2 * sums_pitch_);
    std::byte* scratch = buffers.workspace + scratch_offset_;
    std::fill_n(totals, sums_.numel(), 0.F);
    for (int64_t first = 0; first < b_.shape()[0]; first += length_) {
      const Kernel& piece = *pieces_[first + length_ < b_.shape()[0] ? 0 : 1];
      std::array<const void*, 2> inputs{buffers.in<std::byte>(0) + byte_offset(a_, 1, first),
                                        buffers.in<std::byte>(1) + byte_offset(b_, 0, first)};
      if (piece.packing) {
        piece.packing->kernel->run({&inputs[1], &packed, scratch});
        inputs[1] = packed;
      }
      piece.run({inputs.data(), &sums, scratch});
      for (int64_t i = 0; i < sums_.numel(); ++i) totals[i] += static_cast<float*>(sums)[i];
    }
    convert(*narrow_, totals, buffers.outputs[0]);
  }

 private:
  Spec a_, b_;
  int64_t length_;
  Spec sums_;
  SharedKernel narrow_;
  int64_t sums_pitch_, scratch_offset_;
  std::vector<KernelPtr> pieces_;  // For a whole piece, and for the last.
};

// What widens less than `whole` at a time, if a matmul has one very long axis. A piece stays long
// enough to be as quick, and a B that `whole` keeps packed is not split.
KernelPtr in_pieces(const KernelRequest& request, PrepareKernel prepare, KernelPtr whole) {
  static constexpr int64_t least_length = 2048;
  const Shape& a = request.inputs[0].shape();
  const int64_t columns = request.outputs[0].shape()[1];
  const auto length_for = [](int64_t width) {
    return std::max(piece_bytes / int64_t{sizeof(float)} / std::max<int64_t>(width, 1),
                    least_length);
  };
  if (const int64_t rows = length_for(a[1] + columns); a[0] > 4 * rows)
    return by_rows(request, prepare, ceil_div(a[0], rows));
  // B's panels are padded.
  const int64_t depth = length_for(a[0] + round_up(columns, panel_width()));
  if (a[1] > 4 * depth && request.inputs.size() == 2 && !request.attrs.payload && !whole->packing)
    return std::make_unique<ByDepth>(request, prepare, depth);
  return whole;
}

}  // namespace

KernelPtr prepare_widened(const KernelRequest& request, PrepareKernel prepare) {
  const auto is_narrow = [](const Spec& x) { return compute_dtype(x.dtype()) != x.dtype(); };
  // An epilogue reads any dtype.
  if (!is_narrow(request.inputs[0]) && !is_narrow(request.inputs[1])) return prepare(request);
  KernelPtr whole = std::make_unique<WidenedKernel>(request, prepare);
  if (&request.op != &ops::matmul || request.outputs[0].rank() != 2) return whole;
  return in_pieces(request, prepare, std::move(whole));
}

}  // namespace tandem::cpu_backend
