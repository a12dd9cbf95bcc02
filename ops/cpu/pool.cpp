// Pooling over channels-last images, a window and a vector of channels at a time.
#include "tandem/ops/pool.h"

#include "tandem/ops/cpu/kernels.h"
#include "tandem/runtime/internal/rounding.h"

#define HWY_TARGET_INCLUDE "tandem/ops/cpu/pool.cpp"
#include "tandem/ops/cpu/stored_floats.h"

namespace tandem::cpu_backend {
TANDEM_BEGIN_PER_TARGET

// One window of a channels-last image, clipped to it. Offsets are in elements.
struct PoolPlace {
  int64_t pooled, corner;
  int64_t rows, columns, channels;
  int64_t row_stride;
  int64_t divisor;
  int64_t origin;  // The element of the image that a gradient's output starts at.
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

// For a vector of channels for each `Index`.
template <int... Index, class D, class T>
HWY_INLINE auto largest(D d, const T* x, const PoolPlace& place) {
  constexpr int64_t step = hn::MaxLanes(D());
  const auto larger = [](auto value, auto best) HWY_ATTR {
    return hn::IfThenElse(hn::Or(hn::Gt(value, best), hn::IsNaN(value)), value, best);
  };
  Taps taps(place);
  std::array best{load_floats(d, x + *taps + (Index * step))...};
  for (++taps; taps != std::default_sentinel; ++taps)
    best = {larger(load_floats(d, x + *taps + (Index * step)), best[Index])...};
  return best;
}

template <class D, class T>
HWY_INLINE void add_to(D d, T* sums, hn::Vec<D> value) {
  hn::StoreU(hn::Add(hn::LoadU(d, sums), value), d, sums);
}

// Each struct's `at` takes the first input, the image `x` and the output, from one channel on.
// Sends a value to the first largest pixel, or fetches one from there.
template <bool Sends>
struct Route {
  template <class D, class T, class Out>
  static HWY_INLINE void at(D d, const T* values, const T* x, Out* out, const PoolPlace& place) {
    const auto best = largest<0>(d, x, place)[0];
    auto carried = Sends ? load_floats(d, values + place.pooled) : hn::Zero(d);
    auto is_found = hn::FirstN(d, 0);
    for (const int64_t offset : Taps(place)) {
      const auto value = load_floats(d, x + offset);
      const auto wins = hn::AndNot(is_found, hn::Or(hn::Eq(value, best), hn::IsNaN(value)));
      is_found = hn::Or(is_found, wins);
      if constexpr (Sends) {
        add_to(d, out + (offset - place.origin), hn::IfThenElseZero(wins, carried));
      } else {
        carried = hn::IfThenElse(wins, load_floats(d, values + offset), carried);
      }
    }
    if constexpr (!Sends) store_floats(carried, d, out + place.pooled);
  }
};

struct AverageGradient {
  template <class D, class T>
  static HWY_INLINE void at(D d, const T* upstream, const T* /*x*/, Computed<T>* out,
                            const PoolPlace& place) {
    const auto share = hn::Mul(load_floats(d, upstream + place.pooled),
                               hn::Set(d, 1 / static_cast<Computed<T>>(place.divisor)));
    for (const int64_t offset : Taps(place)) add_to(d, out + (offset - place.origin), share);
  }
};

template <class Rule, class T, int ImageInput, class Out = T>
void over_channels(const Buffers& buffers, const PoolPlace& given) {
  const PoolPlace place = given;  // A copy that no store can alias.
  const T* first = buffers.in<T>(0);
  const T* x = buffers.in<T>(ImageInput);
  Out* out = buffers.out<Out>();
  const hn::ScalableTag<Computed<T>> wide;
  const hn::CappedTag<Computed<T>, 1> one;
  const auto step = static_cast<int64_t>(hn::Lanes(wide));
  int64_t c = 0;
  for (; c + step <= place.channels; c += step) Rule::at(wide, first + c, x + c, out + c, place);
  for (; c < place.channels; ++c) Rule::at(one, first + c, x + c, out + c, place);
}

// The same numbers, as the floats or the doubles of `d`.
template <class D, class V>
HWY_INLINE hn::Vec<D> resized(D d, V x) {
  if constexpr (sizeof(hn::TFromD<D>) > sizeof(hn::TFromV<V>)) {
    return hn::PromoteTo(d, x);
  } else if constexpr (sizeof(hn::TFromD<D>) < sizeof(hn::TFromV<V>)) {
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128
    std::array<double, hn::MaxLanes(D())> wide;  // Highway's own makes infinities finite here.
    std::array<float, hn::MaxLanes(D())> narrow;
    hn::StoreU(x, hn::Rebind<double, D>(), wide.data());
    std::ranges::copy(wide, narrow.begin());
    return hn::LoadU(d, narrow.data());
#else
    return hn::DemoteTo(d, x);
#endif
  } else {
    return x;
  }
}

// Averages a vector of doubles' worth of channels for each `Index`, from channel `c` on, while that
// many are left. A window may be a whole image, which is too long a sum for f32.
template <int... Index, class D, class T>
HWY_INLINE void average_from(int64_t& c, D d, const T* x, T* out, const PoolPlace& place) {
  constexpr int64_t step = hn::MaxLanes(D());
  constexpr int64_t count = step * sizeof...(Index);
  const hn::Rebind<Computed<T>, D> own;
  const auto scale = hn::Set(d, 1 / static_cast<double>(place.divisor));
  for (; c + count <= place.channels; c += count) {
    std::array totals{(static_cast<void>(Index), hn::Zero(d))...};
    for (const int64_t offset : Taps(place)) {
      ((totals[Index] =
            hn::Add(totals[Index], resized(d, load_floats(own, x + offset + c + (Index * step))))),
       ...);
    }
    (store_floats(resized(own, hn::Mul(totals[Index], scale)), own,
                  out + place.pooled + c + (Index * step)),
     ...);
  }
}

template <class T>
void average(const Buffers& buffers, const PoolPlace& given) {
  const PoolPlace place = given;
  const T* x = buffers.in<T>(0);
  int64_t c = 0;
  average_from<0, 1, 2, 3>(c, hn::ScalableTag<double>(), x, buffers.out<T>(), place);
  average_from<0>(c, hn::ScalableTag<double>(), x, buffers.out<T>(), place);
  average_from<0>(c, hn::CappedTag<double, 1>(), x, buffers.out<T>(), place);
}

template <int... Index, class D, class T>
HWY_INLINE void maxima_from(int64_t& c, D d, const T* x, T* out, const PoolPlace& place) {
  constexpr int64_t step = hn::MaxLanes(D());
  for (constexpr int64_t count = step * sizeof...(Index); c + count <= place.channels; c += count) {
    const auto best = largest<Index...>(d, x + c, place);
    (store_floats(best[Index], d, out + place.pooled + c + (Index * step)), ...);
  }
}

template <class T>
void maxima(const Buffers& buffers, const PoolPlace& given) {
  const PoolPlace place = given;
  const T* x = buffers.in<T>(0);
  int64_t c = 0;
  maxima_from<0, 1, 2, 3>(c, hn::ScalableTag<Computed<T>>(), x, buffers.out<T>(), place);
  maxima_from<0>(c, hn::ScalableTag<Computed<T>>(), x, buffers.out<T>(), place);
  maxima_from<0>(c, hn::CappedTag<Computed<T>, 1>(), x, buffers.out<T>(), place);
}

template <class T>
PoolRoutine routine_of(const Op* op) {
  if (op == &ops::max_pool2d) return maxima<T>;
  if (op == &ops::max_pool2d_gradient) return over_channels<Route<true>, T, 1, Computed<T>>;
  if (op == &ops::max_pool2d_select) return over_channels<Route<false>, T, 1>;
  return op == &ops::avg_pool2d ? average<T> : over_channels<AverageGradient, T, 0, Computed<T>>;
}

class Pool final : public Kernel {
 public:
  // Windows overlap, so a gradient, which adds into the image, gives each thread whole images.
  explicit Pool(const KernelRequest& request)
      : attrs_(request.attrs.as<PoolAttrs>()),
        dtype_(request.inputs[0].dtype()),
        at_place_(
            visit_stored_float(dtype_, [&]<class T>() { return routine_of<T>(&request.op); })),
        writes_image_(request.op.traits.gradient_of != nullptr),
        pooled_((writes_image_ ? request.inputs : request.outputs)[0].shape()),
        tasks_(pooled_[0] * (writes_image_ ? 1 : pooled_[2])),
        parts_(useful_parts(request.threads, pooled_[0] * image_elements(), tasks_)) {
    if (writes_image_ && compute_dtype(dtype_) != dtype_)
      workspace_bytes = parts_ * band_pitch() * int64_t{sizeof(float)};
  }

  void run(const Buffers& buffers) const override {
    if (workspace_bytes != 0) {
      parallel_for(parts_, tasks_, [&](int64_t begin, int64_t end, int part) {
        float* band = reinterpret_cast<float*>(buffers.workspace) + (part * band_pitch());
        for (int64_t image = begin; image < end; ++image) add_by_band(buffers, image, band);
      });
      return;
    }
    const int64_t image_bytes = image_elements() * size_of(dtype_);
    const int64_t rows = writes_image_ ? pooled_[2] : 1;
    parallel_each(parts_, tasks_, [&](int64_t task) {
      if (writes_image_)
        std::memset(buffers.out<std::byte>() + (task * image_bytes), 0, image_bytes);
      for (int64_t row = task * rows; row < (task + 1) * rows; ++row) run_row(buffers, row);
    });
  }

 private:
  int64_t row_elements() const { return attrs_.image.width * pooled_[1]; }
  int64_t image_elements() const { return attrs_.image.height * row_elements(); }
  int64_t band_rows() const { return std::min(attrs_.window.size.height, attrs_.image.height); }
  int64_t band_pitch() const { return round_up(band_rows() * row_elements(), 16); }
  int64_t top_of(int64_t row) const {
    return (row % pooled_[2] * attrs_.window.stride.height) - attrs_.window.padding.top;
  }

  // A 16-bit gradient is rounded once. So its sums build up in `band`, in f32, which holds the
  // image's rows that a window covers, and moves down with it.
  void add_by_band(const Buffers& buffers, int64_t image, float* band) const {
    const int64_t length = band_rows() * row_elements();
    const int64_t start = image * image_elements();
    int64_t first = start;  // The element of the output that the band starts at.
    const auto move_to = [&](int64_t y) {
      while (const int64_t count = std::min(start + (y * row_elements()) - first, length)) {
        const void* sums = band;
        narrow_(&sums, buffers.out<uint16_t>() + first, count);
        std::fill_n(std::copy(band + count, band + length, band), count, 0.F);
        first += count;
      }
    };
    std::fill_n(band, length, 0.F);
    for (int64_t row = image * pooled_[2]; row < (image + 1) * pooled_[2]; ++row) {
      move_to(std::max<int64_t>(top_of(row), 0));
      void* sums = band;
      run_row({buffers.inputs, &sums, nullptr}, row, first);
    }
    move_to(attrs_.image.height);
  }

  void run_row(const Buffers& buffers, int64_t row, int64_t origin = 0) const {
    const Window& window = attrs_.window;
    const int64_t channels = pooled_[1];
    const int64_t top = top_of(row);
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
                          row_elements(), divisor, origin});
    }
  }

  PoolAttrs attrs_;
  DType dtype_;
  PoolRoutine at_place_;
  Routine narrow_ = conversion(f32, dtype_);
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
    return TANDEM_WIDEST(prepare_pool)(request);
  };
  add(table, prepare,
      {&ops::max_pool2d, &ops::max_pool2d_gradient, &ops::max_pool2d_select, &ops::avg_pool2d,
       &ops::avg_pool2d_gradient});
}
#endif

}  // namespace tandem::cpu_backend
