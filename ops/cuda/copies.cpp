// The ops that move values: concat, slices at an offset, gather and scatter.
#include <bit>

#include "tandem/ops/cuda/kernels.h"
#include "tandem/ops/cuda/launch.h"
#include "tandem/ops/index.h"
#include "tandem/ops/internal/attributes.h"
#include "tandem/ops/join.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::cuda_backend {
namespace {

struct Ends {
  Strides source, target;
  Strides index = {};  // By default, one index serves all.
  int64_t source_step = 0, target_step = 0;
};

// Copies, or adds, the elements of `walked`, in its memory order.
class Copy {
 public:
  Copy(Gpu& gpu, const Spec& walked, const Ends& ends, bool adds = false)
      : function_(gpu, "copies.cuh", "CopyParams",
                  fmt::format("copy<{}, {}>(p);",
                              adds ? type_name(walked.dtype()) : bits_name(walked.dtype()), adds)) {
    const Strides index = ends.index.empty() ? Strides::filled(walked.rank(), 0) : ends.index;
    const Loops loops(walked.shape(), walked.memory_order(), {ends.source, ends.target, index});
    params_ = {space_of(loops),      strides_of(loops, 0), strides_of(loops, 1),
               strides_of(loops, 2), ends.source_step,     ends.target_step};
  }

  void operator()(const void* source, void* target, const void* index = nullptr) const {
    CopyParams params = params_;
    params.source.data = source;
    params.target.data = target;
    params.index.data = index;
    function_.launch(&params, params.space.count);
  }

 private:
  static const char* bits_name(DType dtype) {
    constexpr std::array names{"unsigned char", "unsigned short", "int", "Int"};
    return names[std::countr_zero(static_cast<uint64_t>(size_of(dtype)))];
  }

  Function function_;
  CopyParams params_;
};

Strides scaled(Strides strides, int64_t axis, int64_t factor) {
  strides[axis] *= factor;
  return strides;
}

Copy whole_copy(const KernelRequest& request) {
  return {Gpu::of(request),
          request.outputs[0],
          {request.inputs[0].strides(), request.outputs[0].strides()}};
}

KernelPtr prepare_concat(const KernelRequest& request) {
  const Spec& output = request.outputs[0];
  const int64_t axis = request.attrs[0];
  std::vector<std::pair<Copy, int64_t>> pieces;
  int64_t begin = 0;
  for (const Spec& input : request.inputs) {
    pieces.emplace_back(Copy(Gpu::of(request), output.dense(output.dtype(), input.shape()),
                             {input.strides(), output.strides()}),
                        begin * output.strides()[axis] * size_of(output.dtype()));
    begin += input.shape()[axis];
  }
  return make_kernel([pieces = std::move(pieces)](const Buffers& buffers) {
    for (size_t i = 0; i < pieces.size(); ++i)
      pieces[i].first(buffers.inputs[i], buffers.out<std::byte>() + pieces[i].second);
  });
}

KernelPtr prepare_slice_at(const KernelRequest& request) {
  const auto attrs = request.attrs.as<SliceAtAttrs>();
  const Strides& strides = request.inputs[1].strides();
  const Copy copy(Gpu::of(request), request.outputs[0],
                  {.source = scaled(strides, attrs.axis, attrs.step),
                   .target = request.outputs[0].strides(),
                   .source_step = strides[attrs.axis]});
  return make_kernel([copy](const Buffers& buffers) {
    copy(buffers.inputs[1], buffers.outputs[0], buffers.inputs[0]);
  });
}

KernelPtr prepare_assign_slice(const KernelRequest& request) {
  const Spec& values = request.inputs[2];
  const Strides& strides = request.outputs[0].strides();
  const Copy copy_slice(
      Gpu::of(request), values,
      {.source = values.strides(), .target = strides, .target_step = strides[request.attrs[0]]});
  KernelPtr kernel =
      make_kernel([copy_slice, copy_all = whole_copy(request)](const Buffers& buffers) {
        if (buffers.inputs[0] != buffers.outputs[0])
          copy_all(buffers.inputs[0], buffers.outputs[0]);
        copy_slice(buffers.inputs[2], buffers.outputs[0], buffers.inputs[1]);
      });
  kernel->may_overwrite = {{.output = 0, .input = 0}};
  return kernel;
}

// Pieces may overlap, so each has a launch of its own.
KernelPtr prepare_sum_slices(const KernelRequest& request) {
  const auto attrs = request.attrs.as<SliceAtAttrs>();
  const Spec& output = request.outputs[0];
  std::vector<Copy> pieces;
  for (const Spec& piece : request.inputs.subspan(1)) {
    pieces.emplace_back(Gpu::of(request), piece,
                        Ends{.source = piece.strides(),
                             .target = scaled(output.strides(), attrs.axis, attrs.step),
                             .target_step = output.strides()[attrs.axis]},
                        true);
  }
  return make_kernel(
      [pieces, gpu = &Gpu::of(request), bytes = output.bytes()](const Buffers& buffers) {
        gpu->fill(buffers.outputs[0], 0, bytes);
        for (size_t i = 0; i < pieces.size(); ++i)
          pieces[i](buffers.inputs[i + 1], buffers.outputs[0], buffers.in<int64_t>(0) + i);
      });
}

KernelPtr prepare_gather(const KernelRequest& request) {
  const Strides& strides = request.inputs[0].strides();
  const int64_t axis = request.attrs[0];
  const Copy copy(Gpu::of(request), request.outputs[0],
                  {scaled(strides, axis, 0), request.outputs[0].strides(),
                   request.inputs[1].strides(), strides[axis]});
  return make_kernel([copy](const Buffers& buffers) {
    copy(buffers.inputs[0], buffers.outputs[0], buffers.inputs[1]);
  });
}

KernelPtr prepare_scatter_add(const KernelRequest& request) {
  Gpu& gpu = Gpu::of(request);
  const Spec& indices = request.inputs[1];
  const Spec& values = request.inputs[2];
  const Spec& output = request.outputs[0];
  const int64_t axis = request.attrs[0];
  Shape lines = output.shape();
  lines[axis] = 1;
  const Loops loops(lines, output.memory_order(),
                    {values.strides(), output.strides(), indices.strides()});
  // Enough threads to fill the GPU, though each must read all of its line's indices.
  const int64_t length = indices.shape()[axis];
  const int64_t wanted =
      std::min({int64_t{512} * gpu.processors() / loops.count(), output.shape()[axis], length});
  const ScatterParams fixed{
      space_of(loops),
      strides_of(loops, 0),
      strides_of(loops, 1),
      strides_of(loops, 2),
      length,
      values.strides()[axis],
      output.strides()[axis],
      indices.strides()[axis],
      static_cast<Int>(std::bit_floor<uint64_t>(std::max<int64_t>(wanted, 1)))};
  const Function add(gpu, "copies.cuh", "ScatterParams",
                     fmt::format("scatter_add<{}>(p);", type_name(output.dtype())));
  return make_kernel([=, copy = whole_copy(request)](const Buffers& buffers) {
    copy(buffers.inputs[0], buffers.outputs[0]);
    ScatterParams params = fixed;
    params.index.data = buffers.inputs[1];
    params.values.data = buffers.inputs[2];
    params.target.data = buffers.outputs[0];
    add.launch(&params, params.space.count * params.partitions);
  });
}

}  // namespace

void add_copies(KernelTable& table) {
  add(table, prepare_concat, {&ops::concat});
  add(table, prepare_slice_at, {&ops::slice_at});
  add(table, prepare_assign_slice, {&ops::assign_slice});
  add(table, prepare_sum_slices, {&ops::sum_slices});
  add(table, prepare_gather, {&ops::gather});
  add(table, prepare_scatter_add, {&ops::scatter_add});
}

}  // namespace tandem::cuda_backend
