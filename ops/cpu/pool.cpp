// Pooling over channels-last images. Every inner loop runs along the channels.
#include "tandem/ops/pool.h"

#include "tandem/ops/cpu/kernels.h"
#include "tandem/runtime/parallel.h"

namespace tandem::cpu_backend {
namespace {

constexpr int64_t channel_chunk = 64;

// One window, clipped to the image, for one chunk of channels. Offsets are in elements.
struct Place {
  int64_t pooled, corner;
  int64_t rows, columns, channels;
  int64_t row_stride, column_stride;
  int64_t divisor;

  template <class Body>
  void for_each_tap(const Body& body) const {
    int32_t tap = 0;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        body(corner + (row * row_stride) + (column * column_stride), tap++);
      }
    }
  }
};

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
      for (int64_t c = 0; c < channels; c += channel_chunk) {
        body(Place{(((row * pooled_[3]) + column) * channels) + c, corner + c, rows, columns,
                   std::min(channel_chunk, channels - c), attrs_.image.width * channels, channels,
                   divisor});
      }
    }
  }

  PoolAttrs attrs_;
  Shape pooled_;
  bool writes_image_;
  int64_t tasks_;
  int parts_;
};

template <class T>
void max_pool(const Buffers& buffers, const Place& place) {
  const T* x = buffers.in<T>(0);
  T* best = buffers.out<T>() + place.pooled;
  std::copy_n(x + place.corner, place.channels, best);
  place.for_each_tap([&](int64_t offset, int32_t) {
#pragma omp simd
    for (int64_t c = 0; c < place.channels; ++c) {
      const T value = x[offset + c];
      const T larger = value > best[c] ? value : best[c];
      best[c] = value != value ? value : larger;  // NOLINT(misc-redundant-expression): NaN test
    }
  });
}

template <class T>
std::array<int32_t, channel_chunk> winning_taps(const T* x, const Place& place) {
  std::array<int32_t, channel_chunk> winners{};
  std::array<T, channel_chunk> best;
  std::copy_n(x + place.corner, place.channels, best.begin());
  place.for_each_tap([&](int64_t offset, int32_t tap) {
#pragma omp simd
    for (int64_t c = 0; c < place.channels; ++c) {
      const T value = x[offset + c];
      const bool wins = beats(value, best[c]);
      best[c] = wins ? value : best[c];
      winners[c] = wins ? tap : winners[c];
    }
  });
  return winners;
}

template <class T>
void max_pool_gradient(const Buffers& buffers, const Place& place) {
  const auto winners = winning_taps(buffers.in<T>(1), place);
  const T* upstream = buffers.in<T>(0) + place.pooled;
  place.for_each_tap([&, image = buffers.out<T>()](int64_t offset, int32_t tap) {
#pragma omp simd
    for (int64_t c = 0; c < place.channels; ++c) {
      const T value = upstream[c];
      image[offset + c] += winners[c] == tap ? value : T{0};
    }
  });
}

template <class T>
void max_pool_select(const Buffers& buffers, const Place& place) {
  const auto winners = winning_taps(buffers.in<T>(1), place);
  place.for_each_tap([&](int64_t offset, int32_t tap) {
    for (int64_t c = 0; c < place.channels; ++c) {
      if (winners[c] == tap) buffers.out<T>()[place.pooled + c] = buffers.in<T>(0)[offset + c];
    }
  });
}

template <class T>
void avg_pool(const Buffers& buffers, const Place& place) {
  std::array<double, channel_chunk> totals{};
  place.for_each_tap([&, x = buffers.in<T>(0)](int64_t offset, int32_t) {
    for (int64_t c = 0; c < place.channels; ++c) totals[c] += x[offset + c];
  });
  const double scale = 1 / static_cast<double>(place.divisor);
  T* out = buffers.out<T>() + place.pooled;
  for (int64_t c = 0; c < place.channels; ++c) out[c] = static_cast<T>(totals[c] * scale);
}

template <class T>
void avg_pool_gradient(const Buffers& buffers, const Place& place) {
  const T scale = 1 / static_cast<T>(place.divisor);
  const T* upstream = buffers.in<T>(0) + place.pooled;
  place.for_each_tap([&, image = buffers.out<T>()](int64_t offset, int32_t) {
    for (int64_t c = 0; c < place.channels; ++c) image[offset + c] += upstream[c] * scale;
  });
}

}  // namespace

KernelPtr prepare_pool(const KernelRequest& request) {
  const Op* op = &request.op;
  const Places places(request, op == &ops::max_pool2d_gradient || op == &ops::avg_pool2d_gradient);
  return visit_float(request.inputs[0].dtype(), [&]<class T>() {
    auto* at_place = max_pool<T>;
    if (op == &ops::max_pool2d_gradient) at_place = max_pool_gradient<T>;
    if (op == &ops::max_pool2d_select) at_place = max_pool_select<T>;
    if (op == &ops::avg_pool2d) at_place = avg_pool<T>;
    if (op == &ops::avg_pool2d_gradient) at_place = avg_pool_gradient<T>;
    return make_kernel([places, at_place](const Buffers& buffers) {
      places.for_each(buffers.out<T>(), [&](const Place& place) { at_place(buffers, place); });
    });
  });
}

}  // namespace tandem::cpu_backend
