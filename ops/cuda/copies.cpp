// The ops that move values: concat, slices at an offset, gather and scatter.
#include <bit>

#include "tandem/ops/cuda/kernels.h"
#include "tandem/ops/internal/slices.h"

namespace tandem::cuda_backend {
namespace {

class Copy {
 public:
  // By default, one index serves all the elements.
  Copy(const KernelRequest& request, const CopyLayout& layout, Strides index = {})
      : function_(Gpu::of(request), "copies.cuh", "CopyParams",
                  fmt::format("copy<{}, {}>(p);",
                              (layout.adds ? type_name : bits_name)(request.outputs[0].dtype()),
                              layout.adds)) {
    if (index.empty()) index = Strides::filled(layout.shape.size(), 0);
    const Loops loops(layout.shape, request.outputs[0].memory_order(),
                      {layout.source, layout.target, index});
    params_ = {space_of(loops),      strides_of(loops, 0), strides_of(loops, 1),
               strides_of(loops, 2), layout.source_step,   layout.target_step};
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

KernelPtr prepare_gather(const KernelRequest& request) {
  const Strides& strides = request.inputs[0].strides();
  const int64_t axis = request.attrs[0];
  const Spec& output = request.outputs[0];
  const Copy copy(request,
                  {output.shape(), scaled(strides, axis, 0), output.strides(), strides[axis]},
                  request.inputs[1].strides());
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
  const Copy copy(request, CopyLayout::of(request.inputs[0], request));
  return make_kernel([=](const Buffers& buffers) {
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
  add_slices<Copy>(table);
  add(table, prepare_gather, {&ops::gather});
  add(table, prepare_scatter_add, {&ops::scatter_add});
}

}  // namespace tandem::cuda_backend
