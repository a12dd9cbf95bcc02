// Kernels that move whole slices along one axis.
#include "tandem/ops/cpu/index/strided_copy.h"
#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/index.h"
#include "tandem/ops/internal/attributes.h"
#include "tandem/ops/join.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::cpu_backend {
namespace {

int64_t stride_bytes(const Spec& spec, int64_t axis) {
  return spec.strides()[axis] * size_of(spec.dtype());
}

KernelPtr prepare_concat(const KernelRequest& request) {
  const Spec& output = request.outputs[0];
  const int64_t axis = request.attrs[0];
  std::vector<std::pair<StridedCopy, int64_t>> pieces;
  int64_t begin = 0;
  for (const Spec& input : request.inputs) {
    pieces.emplace_back(StridedCopy(input, output, request.threads),
                        begin * stride_bytes(output, axis));
    begin += input.shape()[axis];
  }
  return make_kernel([pieces = std::move(pieces)](const Buffers& buffers) {
    for (size_t i = 0; i < pieces.size(); ++i) {
      pieces[i].first(buffers.inputs[i], buffers.out<std::byte>() + pieces[i].second);
    }
  });
}

KernelPtr prepare_slice_offset(const KernelRequest& request) {
  return make_kernel([length = request.attrs[0], size = request.attrs[1]](const Buffers& buffers) {
    const int64_t begin = *buffers.in<int64_t>(0);
    if (begin < 0 || begin > size - length) detail::refuse_slice_offset(begin, length, size);
    *buffers.out<int64_t>() = begin;
  });
}

KernelPtr prepare_slice_at(const KernelRequest& request) {
  const auto attrs = request.attrs.as<SliceAtAttrs>();
  const Spec& x = request.inputs[1];
  const Spec& output = request.outputs[0];
  Strides stepped = x.strides();
  stepped[attrs.axis] *= attrs.step;
  const StridedCopy copy(Spec(x.dtype(), output.shape(), stepped), output, request.threads);
  return make_kernel([copy, stride = stride_bytes(x, attrs.axis)](const Buffers& buffers) {
    copy(buffers.in<std::byte>(1) + (*buffers.in<int64_t>(0) * stride), buffers.outputs[0]);
  });
}

KernelPtr prepare_assign_slice(const KernelRequest& request) {
  const Spec& output = request.outputs[0];
  KernelPtr kernel =
      make_kernel([copy_all = StridedCopy(request.inputs[0], output, request.threads),
                   copy_slice = StridedCopy(request.inputs[2], output, request.threads),
                   stride = stride_bytes(output, request.attrs[0])](const Buffers& buffers) {
        if (buffers.inputs[0] != buffers.outputs[0])
          copy_all(buffers.inputs[0], buffers.outputs[0]);
        copy_slice(buffers.inputs[2],
                   buffers.out<std::byte>() + (*buffers.in<int64_t>(1) * stride));
      });
  kernel->may_overwrite = {{.output = 0, .input = 0}};
  return kernel;
}

KernelPtr prepare_sum_slices(const KernelRequest& request) {
  const auto attrs = request.attrs.as<SliceAtAttrs>();
  const Spec& output = request.outputs[0];
  Strides stepped = output.strides();
  stepped[attrs.axis] *= attrs.step;
  std::vector<Loops> pieces;
  for (const Spec& piece : request.inputs.subspan(1)) {
    pieces.emplace_back(piece.shape(), output.memory_order(),
                        std::vector{piece.strides(), stepped});
  }
  return visit_float(output.dtype(), [&]<class T>() {
    return make_kernel([pieces, count = output.numel(),
                        stride = output.strides()[attrs.axis]](const Buffers& buffers) {
      std::fill_n(buffers.out<T>(), count, T{0});
      for (size_t piece = 0; piece < pieces.size(); ++piece) {
        const Loops& loops = pieces[piece];
        loops.for_each_run<2>(0, loops.count(), [&](const auto& offsets, int64_t length) {
          const T* from = buffers.in<T>(piece + 1) + offsets[0];
          T* to = buffers.out<T>() + (buffers.in<int64_t>(0)[piece] * stride) + offsets[1];
          for (int64_t i = 0; i < length; ++i) to[i * loops.stride(1)] += from[i * loops.stride(0)];
        });
      }
    });
  });
}

}  // namespace

void add_slices(KernelTable& table) {
  add(table, prepare_concat, {&ops::concat});
  add(table, prepare_slice_offset, {&ops::slice_offset});
  add(table, prepare_slice_at, {&ops::slice_at});
  add(table, prepare_assign_slice, {&ops::assign_slice});
  add(table, prepare_sum_slices, {&ops::sum_slices});
}

}  // namespace tandem::cpu_backend
