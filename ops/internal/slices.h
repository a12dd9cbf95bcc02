// The kernels that move whole slices along one axis, for any back end. That brings a `Copy`, which
// is made from the request and a CopyLayout, and called as `copy(source, target, index = nullptr)`.
#pragma once

#include "tandem/ops/index.h"
#include "tandem/ops/internal/assign_slice.h"
#include "tandem/ops/internal/kernels.h"

namespace tandem {

/// The elements of `shape`, from one set of strides to another within the request's output. An i64
/// index, times a step, moves the source and the target.
struct CopyLayout {
  Shape shape;
  Strides source, target;
  int64_t source_step = 0, target_step = 0;
  bool adds = false;  ///< To what the target holds, in f32 or f64.

  /// All of an input.
  static CopyLayout of(const Spec& input, const KernelRequest& request) {
    return {input.shape(), input.strides(), request.outputs[0].strides()};
  }
};

inline Strides scaled(Strides strides, int64_t axis, int64_t factor) {
  strides[axis] *= factor;
  return strides;
}

template <class Copy>
KernelPtr prepare_concat(const KernelRequest& request) {
  const Spec& output = request.outputs[0];
  const int64_t axis = request.attrs[0];
  std::vector<std::pair<Copy, int64_t>> pieces;
  int64_t begin = 0;
  for (const Spec& input : request.inputs) {
    pieces.emplace_back(Copy(request, CopyLayout::of(input, request)),
                        begin * output.strides()[axis] * size_of(output.dtype()));
    begin += input.shape()[axis];
  }
  return make_kernel([pieces = std::move(pieces)](const Buffers& buffers) {
    for (size_t i = 0; i < pieces.size(); ++i)
      pieces[i].first(buffers.inputs[i], buffers.out<std::byte>() + pieces[i].second);
  });
}

template <class Copy>
KernelPtr prepare_slice_at(const KernelRequest& request) {
  const auto attrs = request.attrs.as<SliceAtAttrs>();
  const Spec& output = request.outputs[0];
  const Strides& strides = request.inputs[1].strides();
  const Copy copy(request, {output.shape(), scaled(strides, attrs.axis, attrs.step),
                            output.strides(), strides[attrs.axis]});
  return make_kernel([copy](const Buffers& buffers) {
    copy(buffers.inputs[1], buffers.outputs[0], buffers.in<int64_t>(0));
  });
}

/// With an offset for each index of axis 0, those rows are written one by one.
template <class Copy>
KernelPtr prepare_assign_slice(const KernelRequest& request) {
  const auto attrs = request.attrs.as<AssignSliceAttrs>();
  const Spec& output = request.outputs[0];
  const Spec& values = request.inputs[2];
  const Spec kept = output.dense(output.dtype(), values.shape());
  const int64_t rows = request.inputs[1].numel();
  Shape shape = values.shape();
  if (rows != 1) shape[0] = 1;
  // Moves the slice between the output and a tensor of its own size.
  const auto mover = [&](const Spec& other, bool is_into_output) {
    const int64_t step = output.strides()[attrs.axis];
    const CopyLayout layout = is_into_output
                                  ? CopyLayout{shape, other.strides(), output.strides(), 0, step}
                                  : CopyLayout{shape, output.strides(), other.strides(), step, 0};
    return [copy = Copy(request, layout), rows, from = layout.source[0] * size_of(output.dtype()),
            to = layout.target[0] * size_of(output.dtype())](const void* source, void* target,
                                                             const Buffers& buffers) {
      for (int64_t row = 0; row < rows; ++row) {
        copy(static_cast<const std::byte*>(source) + (row * from),
             static_cast<std::byte*>(target) + (row * to), buffers.in<int64_t>(1) + row);
      }
    };
  };
  if (attrs.role == AssignSliceAttrs::Role::undoes) {
    return make_kernel([restore = mover(kept, true)](const Buffers& buffers) {
      restore(buffers.workspace, buffers.outputs[0], buffers);
    });
  }
  const bool keeps = attrs.role == AssignSliceAttrs::Role::keeps_old;
  const auto body = [copy_all = Copy(request, CopyLayout::of(request.inputs[0], request)),
                     keep = mover(kept, false), write = mover(values, true),
                     keeps](const Buffers& buffers) {
    if (buffers.inputs[0] != buffers.outputs[0]) copy_all(buffers.inputs[0], buffers.outputs[0]);
    if (keeps) keep(buffers.outputs[0], buffers.workspace, buffers);
    write(buffers.inputs[2], buffers.outputs[0], buffers);
  };
  KernelPtr kernel = make_kernel(body, keeps ? kept.bytes() : 0);
  kernel->may_overwrite = {{.output = 0, .input = 0}};
  return kernel;
}

/// Pieces may overlap, so they are added one after another.
template <class Copy>
KernelPtr prepare_sum_slices(const KernelRequest& request) {
  const auto attrs = request.attrs.as<SliceAtAttrs>();
  const Spec& output = request.outputs[0];
  const Strides stepped = scaled(output.strides(), attrs.axis, attrs.step);
  std::vector<Copy> pieces;
  for (const Spec& piece : request.inputs.subspan(1)) {
    pieces.emplace_back(request, CopyLayout{piece.shape(), piece.strides(), stepped, 0,
                                            output.strides()[attrs.axis], true});
  }
  return make_kernel(
      [pieces, output, &backend = backend_of(output.device())](const Buffers& buffers) {
        backend.fill(buffers.outputs[0], 0, output.bytes());
        for (size_t i = 0; i < pieces.size(); ++i)
          pieces[i](buffers.inputs[i + 1], buffers.outputs[0], buffers.in<int64_t>(0) + i);
      });
}

template <class Copy>
void add_slices(KernelTable& table) {
  add(table, prepare_concat<Copy>, {&ops::concat});
  add(table, prepare_slice_at<Copy>, {&ops::slice_at});
  add(table, prepare_assign_slice<Copy>, {&ops::assign_slice});
  add(table, prepare_sum_slices<Copy>, {&ops::sum_slices});
}

}  // namespace tandem
