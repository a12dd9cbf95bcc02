// Pooling over channels-last images: the walk over the places.
#include "tandem/ops/pool.h"

#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/cpu/pool/pool.h"
#include "tandem/ops/internal/attributes.h"
#include "tandem/runtime/parallel.h"

namespace tandem::cpu_backend {
namespace {

class Places {
 public:
  // Windows overlap, so a gradient, which adds into the image, gives each thread whole images.
  Places(const KernelRequest& request, bool writes_image)
      : attrs_(request.attrs.as<PoolAttrs>()),
        pooled_((writes_image ? request.inputs : request.outputs)[0].shape()),
        writes_image_(writes_image),
        tasks_(pooled_[0] * (writes_image ? 1 : pooled_[2])),
        parts_(useful_parts(request.threads, pooled_[0] * image_elements(), tasks_)) {}

  template <class T, class Body>
  void for_each(T* output, const Body& body) const {
    parallel_for(parts_, tasks_, [&](int64_t begin, int64_t end, int) {
      for (int64_t task = begin; task < end; ++task) {
        if (writes_image_) std::fill_n(output + (task * image_elements()), image_elements(), T{0});
        const int64_t rows = writes_image_ ? pooled_[2] : 1;
        for (int64_t row = task * rows; row < (task + 1) * rows; ++row) for_each_in_row(row, body);
      }
    });
  }

 private:
  int64_t image_elements() const { return attrs_.image.height * attrs_.image.width * pooled_[1]; }

  template <class Body>
  void for_each_in_row(int64_t row, const Body& body) const {
    const Window& window = attrs_.window;
    const int64_t channels = pooled_[1];
    const int64_t top = (row % pooled_[2] * window.stride.height) - window.padding.top;
    const int64_t y = std::max<int64_t>(top, 0);
    const int64_t rows = std::min(top + window.size.height, attrs_.image.height) - y;
    for (int64_t column = 0; column < pooled_[3]; ++column) {
      const int64_t left = (column * window.stride.width) - window.padding.left;
      const int64_t x = std::max<int64_t>(left, 0);
      const int64_t columns = std::min(left + window.size.width, attrs_.image.width) - x;
      const int64_t corner =
          (row / pooled_[2] * image_elements()) + (((y * attrs_.image.width) + x) * channels);
      const int64_t divisor =
          attrs_.count_include_pad != 0 ? window.size.height * window.size.width : rows * columns;
      body(PoolPlace{((row * pooled_[3]) + column) * channels, corner, rows, columns, channels,
                     attrs_.image.width * channels, divisor});
    }
  }

  PoolAttrs attrs_;
  Shape pooled_;
  bool writes_image_;
  int64_t tasks_;
  int parts_;
};

KernelPtr prepare_pool(const KernelRequest& request) {
  const Op* op = &request.op;
  const Places places(request, op == &ops::max_pool2d_gradient || op == &ops::avg_pool2d_gradient);
  return visit_float(request.inputs[0].dtype(), [&]<class T>() {
    return make_kernel([places,
                        at_place = pool_routine(*op, dtype_of<T>())](const Buffers& buffers) {
      places.for_each(buffers.out<T>(), [&](const PoolPlace& place) { at_place(buffers, place); });
    });
  });
}

}  // namespace

void add_pools(KernelTable& table) {
  add(table, also_16_bits<prepare_pool>,
      {&ops::max_pool2d, &ops::max_pool2d_gradient, &ops::max_pool2d_select, &ops::avg_pool2d,
       &ops::avg_pool2d_gradient});
}

}  // namespace tandem::cpu_backend
