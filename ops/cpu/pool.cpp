// Pooling over channels-last images, a window and a vector of channels at a time.
#include "tandem/ops/pool.h"

#include "tandem/ops/cpu/kernels.h"

#define HWY_TARGET_INCLUDE "tandem/ops/cpu/pool.cpp"
#include "tandem/ops/cpu/vectors.h"

namespace tandem::cpu_backend {
TANDEM_BEGIN_PER_TARGET

// One window of a channels-last image, clipped to it. Offsets are in elements.
struct PoolPlace {
  int64_t pooled, corner;
  int64_t rows, columns, channels;
  int64_t row_stride;
  int64_t divisor;
};

using PoolRoutine = void (*)(const Buffers&, const PoolPlace&);

// The offsets of a window's pixels, row by row.
class Taps {
 public:
  explicit Taps(const PoolPlace& place)
      : place_(&place),
        offset_(place.corner),
        columns_left_(place.columns),
        rows_left_(place.rows) {}

  Taps begin() const { return *this; }
  std::default_sentinel_t end() const { return {}; }
  bool operator==(std::default_sentinel_t /*end*/) const { return rows_left_ == 0; }
  int64_t operator*() const { return offset_; }
  HWY_INLINE void operator++() {
    offset_ += place_->channels;
    if (--columns_left_ != 0) return;
    columns_left_ = place_->columns;
    offset_ += place_->row_stride - (place_->columns * place_->channels);
    --rows_left_;
  }

 private:
  const PoolPlace* place_;
  int64_t offset_, columns_left_, rows_left_;
};

template <class D, class T>
HWY_INLINE hn::Vec<D> largest(D d, const T* x, const PoolPlace& place) {
  auto best = hn::LoadU(d, x + place.corner);
  for (const int64_t offset : Taps(place)) {
    const auto value = hn::LoadU(d, x + offset);
    best = hn::IfThenElse(hn::Or(hn::Gt(value, best), hn::IsNaN(value)), value, best);
  }
  return best;
}

// Each struct's `at` takes the first input, the image `x` and the output, from one channel on.
struct Max {
  template <class D, class T>
  static HWY_INLINE void at(D d, const T* /*first*/, const T* x, T* out, const PoolPlace& place) {
    hn::StoreU(largest(d, x, place), d, out + place.pooled);
  }
};

// Sends a value to the first largest pixel, or fetches one from there.
template <bool Sends>
struct Route {
  template <class D, class T>
  static HWY_INLINE void at(D d, const T* values, const T* x, T* out, const PoolPlace& place) {
    const auto best = largest(d, x, place);
    auto carried = Sends ? hn::LoadU(d, values + place.pooled) : hn::Zero(d);
    auto is_found = hn::FirstN(d, 0);
    for (const int64_t offset : Taps(place)) {
      const auto value = hn::LoadU(d, x + offset);
      const auto wins = hn::AndNot(is_found, hn::Or(hn::Eq(value, best), hn::IsNaN(value)));
      is_found = hn::Or(is_found, wins);
      if constexpr (Sends) {
        hn::StoreU(hn::Add(hn::LoadU(d, out + offset), hn::IfThenElseZero(wins, carried)), d,
                   out + offset);
      } else {
        carried = hn::IfThenElse(wins, hn::LoadU(d, values + offset), carried);
      }
    }
    if constexpr (!Sends) hn::StoreU(carried, d, out + place.pooled);
  }
};

struct AverageGradient {
  template <class D, class T>
  static HWY_INLINE void at(D d, const T* upstream, const T* /*x*/, T* out,
                            const PoolPlace& place) {
    const auto share = hn::Mul(hn::LoadU(d, upstream + place.pooled),
                               hn::Set(d, 1 / static_cast<T>(place.divisor)));
    for (const int64_t offset : Taps(place))
      hn::StoreU(hn::Add(hn::LoadU(d, out + offset), share), d, out + offset);
  }
};

template <class Rule, class T, int ImageInput>
void over_channels(const Buffers& buffers, const PoolPlace& given) {
  const PoolPlace place = given;  // A copy that no store can alias.
  const T* first = buffers.in<T>(0);
  const T* x = buffers.in<T>(ImageInput);
  T* out = buffers.out<T>();
  const hn::ScalableTag<T> wide;
  const auto step = static_cast<int64_t>(hn::Lanes(wide));
  int64_t c = 0;
  for (; c + step <= place.channels; c += step) Rule::at(wide, first + c, x + c, out + c, place);
  for (; c < place.channels; ++c) Rule::at(hn::CappedTag<T, 1>(), first + c, x + c, out + c, place);
}

// Sums in doubles, because a window may be a whole image.
template <class T>
void average(const Buffers& buffers, const PoolPlace& place) {
  constexpr int64_t chunk = 64;
  const double scale = 1 / static_cast<double>(place.divisor);
  for (int64_t first = 0; first < place.channels; first += chunk) {
    const int64_t count = std::min(chunk, place.channels - first);
    const T* x = buffers.in<T>(0) + first;
    std::array<double, chunk> totals{};
    for (const int64_t offset : Taps(place)) {
      for (int64_t c = 0; c < count; ++c) totals[c] += x[offset + c];
    }
    T* out = buffers.out<T>() + place.pooled + first;
    for (int64_t c = 0; c < count; ++c) out[c] = static_cast<T>(totals[c] * scale);
  }
}

template <class T>
PoolRoutine routine_of(const Op* op) {
  if (op == &ops::max_pool2d) return over_channels<Max, T, 0>;
  if (op == &ops::max_pool2d_gradient) return over_channels<Route<true>, T, 1>;
  if (op == &ops::max_pool2d_select) return over_channels<Route<false>, T, 1>;
  return op == &ops::avg_pool2d ? average<T> : over_channels<AverageGradient, T, 0>;
}

class Pool final : public Kernel {
 public:
  // Windows overlap, so a gradient, which adds into the image, gives each thread whole images.
  explicit Pool(const KernelRequest& request)
      : attrs_(request.attrs.as<PoolAttrs>()),
        dtype_(request.inputs[0].dtype()),
        at_place_(dtype_ == f64 ? routine_of<double>(&request.op) : routine_of<float>(&request.op)),
        writes_image_(request.op.traits.gradient_of != nullptr),
        pooled_((writes_image_ ? request.inputs : request.outputs)[0].shape()),
        tasks_(pooled_[0] * (writes_image_ ? 1 : pooled_[2])),
        parts_(useful_parts(request.threads, pooled_[0] * image_elements(), tasks_)) {}

  void run(const Buffers& buffers) const override {
    const int64_t image_bytes = image_elements() * size_of(dtype_);
    const int64_t rows = writes_image_ ? pooled_[2] : 1;
    parallel_each(parts_, tasks_, [&](int64_t task) {
      if (writes_image_)
        std::memset(buffers.out<std::byte>() + (task * image_bytes), 0, image_bytes);
      for (int64_t row = task * rows; row < (task + 1) * rows; ++row) run_row(buffers, row);
    });
  }

 private:
  int64_t image_elements() const { return attrs_.image.height * attrs_.image.width * pooled_[1]; }

  void run_row(const Buffers& buffers, int64_t row) const {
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
      at_place_(buffers, {((row * pooled_[3]) + column) * channels, corner, rows, columns, channels,
                          attrs_.image.width * channels, divisor});
    }
  }

  PoolAttrs attrs_;
  DType dtype_;
  PoolRoutine at_place_;
  bool writes_image_;
  Shape pooled_;
  int64_t tasks_;
  int parts_;
};

KernelPtr prepare_pool(const KernelRequest& request) { return std::make_unique<Pool>(request); }

TANDEM_END_PER_TARGET

#if HWY_ONCE
void add_pools(KernelTable& table) {
  const PrepareKernel prepare = [](const KernelRequest& request) {
    return prepare_widened(request, TANDEM_WIDEST(prepare_pool));
  };
  add(table, prepare,
      {&ops::max_pool2d, &ops::max_pool2d_gradient, &ops::max_pool2d_select, &ops::avg_pool2d,
       &ops::avg_pool2d_gradient});
}
#endif

}  // namespace tandem::cpu_backend
