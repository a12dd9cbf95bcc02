// Resizing, one axis at a time: each output is a weighted sum of a few inputs.
#include <cmath>
#include <numeric>

#include "tandem/models/onnx/internal/operator.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/index.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::onnx_format {
namespace {

constexpr double longest_side = 1 << 24;

// Places are f32, as in other runtimes, so that the nearest input is the same one.
struct Stretch {
  int axis;
  float from, to, scale;
  float crop_begin = 0, crop_end = 1;
};

struct Method {
  std::string mode, coordinates, rounding;
  double cubic_coefficient, beyond_crop;
  bool antialiases, excludes_outside;

  // Opsets before 11 know only one way.
  explicit Method(const Call& c)
      : mode(c.get<std::string>("mode", "nearest")),
        coordinates(c.get<std::string>("coordinate_transformation_mode",
                                       c.opset < 11 ? "asymmetric" : "half_pixel")),
        rounding(c.get<std::string>("nearest_mode", c.opset < 11 ? "" : "round_prefer_floor")),
        cubic_coefficient(c.get<double>("cubic_coeff_a", -0.75)),
        beyond_crop(c.get<double>("extrapolation_value", 0)),
        antialiases(c.flag("antialias")),
        excludes_outside(c.flag("exclude_outside")) {}

  bool blends() const { return mode != "nearest"; }
  bool crops() const { return coordinates == "tf_crop_and_resize"; }

  // Where output `place` lies among the inputs.
  float source(float place, const Stretch& s) const {
    const float last = s.from - 1;
    if (coordinates == "asymmetric") return place / s.scale;
    if (coordinates == "tf_half_pixel_for_nn") return (place + 0.5F) / s.scale;
    if (coordinates == "align_corners") return s.to == 1 ? 0 : place * last / (s.to - 1);
    if (crops()) {
      if (s.to == 1) return (s.crop_begin + s.crop_end) * last / 2;
      return (s.crop_begin * last) + (place * (s.crop_end - s.crop_begin) * last / (s.to - 1));
    }
    if (coordinates == "pytorch_half_pixel" && s.to == 1) return 0;
    const float shift =
        coordinates == "half_pixel_symmetric" ? s.from / 2 * (1 - (s.to / (s.from * s.scale))) : 0;
    return shift + ((place + 0.5F) / s.scale) - 0.5F;
  }

  double nearest(double at, float scale) const {
    if (rounding == "floor") return std::floor(at);
    if (rounding == "ceil") return std::ceil(at);
    // Old opsets do not say. This is what ONNX Runtime does.
    if (rounding.empty()) return scale < 1 ? std::ceil(at) : std::floor(at);
    return rounding == "round_prefer_ceil" ? std::floor(at + 0.5) : std::ceil(at - 0.5);
  }

  // Keys's cubic, or a triangle.
  double weight(double d) const {
    const double a = cubic_coefficient;
    if (mode == "linear") return std::max(1 - d, 0.0);
    if (d >= 2) return 0;
    return d <= 1 ? ((((a + 2) * d) - (a + 3)) * d * d) + 1 : a * (((((d - 5) * d) + 8) * d) - 4);
  }
};

// For each tap, its input and its weight in each output.
struct TapTable {
  std::vector<Integers> indices;
  std::vector<std::vector<double>> weights;
};

TapTable taps_at(const std::vector<double>& places, const Stretch& s, const Method& method) {
  const double squeeze = method.antialiases ? std::min(s.scale, 1.F) : 1;
  const double reach = std::ceil((method.mode == "linear" ? 1 : 2) / squeeze);
  const auto count = static_cast<size_t>(method.blends() ? 2 * reach : 1);
  TapTable table{std::vector<Integers>(count), std::vector<std::vector<double>>(count)};
  std::vector<double> weights(count);
  for (const double at : places) {
    const auto index = [&](size_t tap) {
      return method.blends() ? std::floor(at) + 1 - reach + static_cast<double>(tap)
                             : method.nearest(at, s.scale);
    };
    for (size_t tap = 0; tap < count; ++tap) {
      const bool is_left_out = method.excludes_outside && (index(tap) < 0 || index(tap) >= s.from);
      weights[tap] = is_left_out ? 0 : method.weight(std::abs(at - index(tap)) * squeeze);
    }
    // Taps with no weight share the heaviest one's: 0 would make NaN of an infinite input.
    const auto heaviest = static_cast<size_t>(std::ranges::max_element(weights) - weights.begin());
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    const double share =
        weights[heaviest] / static_cast<double>(1 + std::ranges::count(weights, 0.0));
    for (size_t tap = 0; tap < count; ++tap) {
      const bool shares = tap == heaviest || weights[tap] == 0;
      table.indices[tap].push_back(
          static_cast<int64_t>(std::clamp<double>(index(shares ? heaviest : tap), 0, s.from - 1)));
      table.weights[tap].push_back(total == 0 ? 0 : (shares ? share : weights[tap]) / total);
    }
  }
  return table;
}

// A blend has at least 32 bits.
Tensor resize_axis(const Tensor& x, const Stretch& s, const Method& method) {
  if (s.to == 0) return slice(x, s.axis, 0, 0);
  std::vector<double> places(static_cast<size_t>(s.to));
  for (size_t i = 0; i < places.size(); ++i) places[i] = method.source(static_cast<float>(i), s);
  const TapTable table = taps_at(places, s, method);
  const auto along = [&](const std::vector<double>& list) {
    return along_axis(tensor(list), s.axis, x.rank());
  };
  Tensor total;
  for (size_t tap = 0; tap < table.indices.size(); ++tap) {
    const Tensor picked = take_in_order(x, tensor(table.indices[tap]), s.axis);
    const Tensor factors = cast(along(table.weights[tap]), compute_dtype(x.dtype()));
    total = !method.blends() ? picked
            : tap == 0       ? picked * factors
                             : multiply_add(picked, factors, total);
  }
  if (!method.crops()) return total;
  return where(logical_and(along(places) >= 0, along(places) <= s.from - 1), total,
               cast(tensor(method.beyond_crop), total.dtype()));
}

std::vector<Stretch> stretches_of(const Call& c, const Method& method) {
  const Tensor& x = c[0];
  const bool has_sizes = c.has(3) && c[3].numel() != 0;
  const size_t scales = c.opset < 11 ? 1 : 2;
  const auto given = c.opset < 9 ? c.get<std::vector<double>>("scales")
                                 : c[has_sizes ? 3 : scales].to_vector<double>();
  const auto* listed = c.find<Integers>("axes");
  const Dims axes = listed != nullptr ? Dims(*listed) : all_axes(x.rank());
  if (std::ssize(given) != axes.size()) fail("its scales or sizes do not suit {}", x.spec());
  const auto crop = method.crops() ? c[1].to_vector<float>() : std::vector<float>();
  if (method.crops() && (crop.size() != 2 * given.size() || !std::ranges::all_of(crop, [](float v) {
                           return std::abs(v) < longest_side;
                         })))
    fail("its roi does not suit {}", x.spec());
  std::vector<Stretch> stretches;
  for (int i = 0; i < axes.size(); ++i) {
    const int axis = resolve_axis("Resize", axes[i], x.spec());
    const auto from = static_cast<float>(x.size(axis));
    const auto stated = static_cast<float>(given[i]);
    stretches.push_back(has_sizes ? Stretch{axis, from, stated, from == stated ? 1 : stated / from}
                                  : Stretch{axis, from, std::floor(from * stated), stated});
    if (!method.crops()) continue;
    stretches.back().crop_begin = crop[i];
    stretches.back().crop_end = crop[i + axes.size()];
  }
  const auto policy = c.get<std::string>("keep_aspect_ratio_policy", "stretch");
  if (!has_sizes || policy == "stretch" || stretches.empty()) return stretches;
  const auto [least, most] = std::ranges::minmax(stretches, {}, &Stretch::scale);
  for (Stretch& s : stretches) {
    s.scale = policy == "not_larger" ? least.scale : most.scale;
    s.to = std::round(s.from * s.scale);
  }
  return stretches;
}

Tensor resized(const Call& c) {
  const Method method(c);
  Tensor x = c[0];
  // A quantised model blends its codes. The results are truncated, as in ONNX Runtime.
  if (method.blends() && (x.dtype() == u8 || x.dtype() == i8)) x = cast(x, f32);
  if (method.blends() && !is_float(x.dtype()))
    fail("it blends only floats and bytes, not {}", x.spec());
  // The passes over the largest tensors are along outer axes, where they move whole lines.
  std::vector<Stretch> stretches = stretches_of(c, method);
  std::ranges::sort(stretches, {}, [](const Stretch& s) {
    return s.scale > 1 ? std::pair(1, -s.axis) : std::pair(0, s.axis);
  });
  for (const Stretch& s : stretches) {
    if (s.scale == 1 && s.crop_begin == 0 && s.crop_end == 1) continue;
    if (!(s.to >= 0) || s.to > longest_side || s.from == 0)
      fail("it cannot make {} items of {}", s.to, s.from);
    x = resize_axis(x, s, method);
  }
  // As in ONNX Runtime, scales that change no size change nothing.
  return x.shape() == c[0].shape() && !method.crops() ? c[0] : cast(x, c[0].dtype());
}

}  // namespace

std::vector<Operator> resize_operators() {
  return {
      {"Upsample", 7, "scales mode=nearest|linear", resized, 1},
      {"Resize", 10,
       "mode=nearest|linear|cubic nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil "
       "coordinate_transformation_mode=half_pixel|half_pixel_symmetric|pytorch_half_pixel|"
       "asymmetric|align_corners|tf_half_pixel_for_nn|tf_crop_and_resize axes cubic_coeff_a "
       "exclude_outside antialias keep_aspect_ratio_policy=stretch|not_larger|not_smaller "
       "extrapolation_value",
       resized, 1},
  };
}

}  // namespace tandem::onnx_format
