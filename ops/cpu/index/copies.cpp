// The ops that move values: copy, concat, slices at an offset, gather and scatter.
#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/cpu/strided_copy.h"
#include "tandem/ops/internal/slices.h"
#include "tandem/ops/softmax.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::cpu_backend {
namespace {

class Copy {
 public:
  Copy(const KernelRequest& request, const CopyLayout& layout)
      : element_bytes_(size_of(request.outputs[0].dtype())),
        copy_({layout.shape, request.outputs[0].memory_order(), {layout.source, layout.target}},
              element_bytes_, layout.adds),
        source_step_(layout.source_step),
        target_step_(layout.target_step),
        parts_(layout.adds ? 1 : useful_parts(request.threads, copy_.loops().count())) {}

  void operator()(const void* source, void* target, const int64_t* index = nullptr) const {
    const int64_t moved = index != nullptr ? *index * element_bytes_ : 0;
    parallel_for(parts_, copy_.loops().count(), [&](int64_t begin, int64_t end, int) {
      copy_(static_cast<const std::byte*>(source) + (moved * source_step_),
            static_cast<std::byte*>(target) + (moved * target_step_), begin, end);
    });
  }

 private:
  int64_t element_bytes_;
  StridedCopy copy_;
  int64_t source_step_, target_step_;
  int parts_;
};

// A Program's tiles would take too few rows of a large transposed source at a time.
KernelPtr prepare_copy(const KernelRequest& request) {
  const Spec& x = request.inputs[0];
  if (x.strides() == request.outputs[0].strides())
    return prepare_program(detail::Program::of(request), request.inputs, request.threads);
  return make_kernel([copy = Copy(request, CopyLayout::of(x, request))](const Buffers& buffers) {
    copy(buffers.inputs[0], buffers.outputs[0]);
  });
}

// Pairs each element of `listed`, which is shaped like the indices, with the element of `indexed`
// that its index names. It runs on one thread, so the order of sums is fixed.
class IndexWalk {
 public:
  IndexWalk(const KernelRequest& request, const Spec& indexed, const Spec& listed)
      : axis_stride_(indexed.strides()[request.attrs[0]]),
        loops_(listed.shape(), all_axes(listed.rank()),
               {request.inputs[1].strides(), scaled(indexed.strides(), request.attrs[0], 0),
                listed.strides()}) {}

  template <class Visit>
  void operator()(const int64_t* indices, const Visit& visit) const {
    const int64_t indexed_step = loops_.stride(1);
    const int64_t listed_step = loops_.stride(2);
    loops_.for_each_run<3>(0, loops_.count(), [&](const auto& offsets, int64_t length) {
      // One index often serves a whole row, as in an embedding.
      const int64_t shared = loops_.stride(0) == 0 ? length : 1;
      for (int64_t i = 0; i < length; i += shared) {
        const int64_t first =
            offsets[1] + (indices[offsets[0] + (i * loops_.stride(0))] * axis_stride_);
        for (int64_t j = i; j < i + shared; ++j) {
          visit(first + (j * indexed_step), offsets[2] + (j * listed_step));
        }
      }
    });
  }

 private:
  int64_t axis_stride_;
  Loops loops_;
};

KernelPtr prepare_check_indices(const KernelRequest& request) {
  return make_kernel([count = request.inputs[0].numel(),
                      range = request.attrs.as<IndexRange>()](const Buffers& buffers) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t index = buffers.in<int64_t>(0)[i];
      if (index >= range.lowest() && index < range.size) {
        buffers.out<int64_t>()[i] = index < 0 ? index + range.size : index;
      } else if (index == ignored_label && range.takes_padding()) {
        buffers.out<int64_t>()[i] = index;
      } else {
        range.refuse(index, i);
      }
    }
  });
}

KernelPtr prepare_slice_offset(const KernelRequest& request) {
  return make_kernel([count = request.inputs[0].numel(), length = request.attrs[0],
                      size = request.attrs[1]](const Buffers& buffers) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t begin = buffers.in<int64_t>(0)[i];
      if (begin < 0 || begin > size - length) detail::refuse_slice_offset(begin, length, size);
      buffers.out<int64_t>()[i] = begin;
    }
  });
}

// One index often serves a whole row, as in an embedding, which is then one copy.
KernelPtr prepare_gather(const KernelRequest& request) {
  const Spec& x = request.inputs[0];
  const Spec& output = request.outputs[0];
  const int64_t axis_stride = x.strides()[request.attrs[0]];
  const Loops loops(
      output.shape(), all_axes(output.rank()),
      {request.inputs[1].strides(), scaled(x.strides(), request.attrs[0], 0), output.strides()});
  const int parts = useful_parts(request.threads, output.numel());
  return visit_bits(size_of(x.dtype()), [&]<class T>() {
    return make_kernel([=](const Buffers& buffers) {
      const int64_t index_step = loops.stride(0);
      const int64_t step = loops.stride(1);
      const auto fetch = [&](const auto& offsets, int64_t length) {
        const int64_t* index = buffers.in<int64_t>(1) + offsets[0];
        const T* source = buffers.in<T>(0) + offsets[1];
        T* target = buffers.out<T>() + offsets[2];
        if (index_step == 0 && step == 1) {
          std::copy_n(source + (*index * axis_stride), length, target);
          return;
        }
        for (int64_t i = 0; i < length; ++i)
          target[i] = source[(index[i * index_step] * axis_stride) + (i * step)];
      };
      parallel_for(parts, loops.count(), [&](int64_t begin, int64_t end, int) {
        loops.for_each_run<3>(begin, end, fetch);
      });
    });
  });
}

KernelPtr prepare_scatter_add(const KernelRequest& request) {
  const IndexWalk walk(request, request.outputs[0], request.inputs[2]);
  const Copy copy(request, CopyLayout::of(request.inputs[0], request));
  return visit_computable(request.inputs[0].dtype(), [&]<class T>() {
    return make_kernel([walk, copy](const Buffers& buffers) {
      copy(buffers.inputs[0], buffers.outputs[0]);
      walk(buffers.in<int64_t>(1),
           [values = buffers.in<T>(2), out = buffers.out<T>()](int64_t indexed, int64_t listed) {
             out[indexed] = static_cast<T>(out[indexed] + values[listed]);
           });
    });
  });
}

}  // namespace

void add_copies(KernelTable& table) {
  add_slices<Copy>(table);
  add(table, prepare_copy, {&ops::copy});
  add(table, prepare_slice_offset, {&ops::slice_offset});
  add(table, prepare_check_indices, {&ops::check_indices});
  add(table, prepare_gather, {&ops::gather});
  add(table, prepare_scatter_add, {&ops::scatter_add});
}

}  // namespace tandem::cpu_backend
