// The ops that move values: concat, slices at an offset, gather and scatter.
#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/internal/slices.h"
#include "tandem/ops/softmax.h"

namespace tandem::cpu_backend {
namespace {

class Copy {
 public:
  Copy(const KernelRequest& request, const CopyLayout& layout)
      : loops_(layout.shape, request.outputs[0].memory_order(), {layout.source, layout.target}),
        source_step_(layout.source_step),
        target_step_(layout.target_step),
        parts_(layout.adds ? 1 : useful_parts(request.threads, loops_.count())) {
    const DType dtype = request.outputs[0].dtype();
    const Walk adding = dtype == f64 ? &Copy::walk<double, true> : &Copy::walk<float, true>;
    walk_ = layout.adds ? adding : visit_bits(size_of(dtype), []<class T>() -> Walk {
      return &Copy::walk<T, false>;
    });
  }

  void operator()(const void* source, void* target, const int64_t* index = nullptr) const {
    (this->*walk_)(source, target, index != nullptr ? *index : 0);
  }

 private:
  using Walk = void (Copy::*)(const void*, void*, int64_t) const;

  template <class T, bool Adds>
  void walk(const void* source, void* target, int64_t index) const {
    const int64_t from_step = loops_.stride(0);
    const int64_t to_step = loops_.stride(1);
    const T* first_from = static_cast<const T*>(source) + (index * source_step_);
    T* first_to = static_cast<T*>(target) + (index * target_step_);
    parallel_for(parts_, loops_.count(), [&](int64_t begin, int64_t end, int) {
      loops_.for_each_run<2>(begin, end, [&](const auto& offsets, int64_t length) {
        const T* from = first_from + offsets[0];
        T* to = first_to + offsets[1];
        if constexpr (Adds) {
          for (int64_t i = 0; i < length; ++i) to[i * to_step] += from[i * from_step];
        } else if (from_step == 1 && to_step == 1) {
          std::memcpy(to, from, length * sizeof(T));
        } else {
          for (int64_t i = 0; i < length; ++i) to[i * to_step] = from[i * from_step];
        }
      });
    });
  }

  Loops loops_;
  int64_t source_step_, target_step_;
  int parts_;
  Walk walk_;
};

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
  return make_kernel([length = request.attrs[0], size = request.attrs[1]](const Buffers& buffers) {
    const int64_t begin = *buffers.in<int64_t>(0);
    if (begin < 0 || begin > size - length) detail::refuse_slice_offset(begin, length, size);
    *buffers.out<int64_t>() = begin;
  });
}

KernelPtr prepare_gather(const KernelRequest& request) {
  const IndexWalk walk(request, request.inputs[0], request.outputs[0]);
  return visit_bits(size_of(request.inputs[0].dtype()), [&]<class T>() {
    return make_kernel([walk](const Buffers& buffers) {
      walk(buffers.in<int64_t>(1),
           [x = buffers.in<T>(0), out = buffers.out<T>()](int64_t indexed, int64_t listed) {
             out[listed] = x[indexed];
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
  add(table, prepare_slice_offset, {&ops::slice_offset});
  add(table, prepare_check_indices, {&ops::check_indices});
  add(table, prepare_gather, {&ops::gather});
  add(table, prepare_scatter_add, {&ops::scatter_add});
}

}  // namespace tandem::cpu_backend
