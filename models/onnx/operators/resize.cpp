// Resizing, one axis at a time: each output is a weighted sum of a few inputs.
#include <cmath>

#include "tandem/models/onnx/internal/operator.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/index.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::onnx_format {
namespace {

constexpr double longest_side = 1 << 24;

struct Method {
  std::string mode, coordinates, rounding;
  double cubic_coefficient;

  // Opsets before 11 know only one way.
  explicit Method(const Call& c)
      : mode(c.get<std::string>("mode", "nearest")),
        coordinates(c.get<std::string>("coordinate_transformation_mode",
                                       c.opset < 11 ? "asymmetric" : "half_pixel")),
        rounding(c.get<std::string>("nearest_mode", c.opset < 11 ? "" : "round_prefer_floor")),
        cubic_coefficient(c.get<double>("cubic_coeff_a", -0.75)) {}

  int taps() const { return mode == "nearest" ? 1 : mode == "linear" ? 2 : 4; }

  // Where output `place` of `to` lies among `from` inputs. It is f32, as in other runtimes, so that
  // the nearest input is the same one.
  float source(float place, float from, float to, float scale) const {
    if (coordinates == "asymmetric") return place / scale;
    if (to == 1 && coordinates != "half_pixel") return 0;
    if (coordinates == "align_corners") return place * (from - 1) / (to - 1);
    return ((place + 0.5F) / scale) - 0.5F;
  }

  double first_tap(double at, float scale) const {
    if (taps() > 1 || rounding == "floor") return std::floor(at) - (taps() == 4 ? 1 : 0);
    if (rounding == "ceil") return std::ceil(at);
    // Old opsets do not say. This is what ONNX Runtime does.
    if (rounding.empty()) return scale < 1 ? std::ceil(at) : std::floor(at);
    return rounding == "round_prefer_ceil" ? std::floor(at + 0.5) : std::ceil(at - 0.5);
  }

  // Keys's cubic, or a triangle.
  double weight(double d) const {
    const double a = cubic_coefficient;
    if (taps() == 2) return 1 - d;
    return d <= 1 ? ((((a + 2) * d) - (a + 3)) * d * d) + 1 : a * (((((d - 5) * d) + 8) * d) - 4);
  }
};

// A blend has at least 32 bits.
Tensor resize_axis(const Tensor& x, int axis, int64_t size, float scale, const Method& method) {
  const auto from = static_cast<float>(x.size(axis));
  Shape along = Shape::filled(x.rank() - axis, 1);
  along[0] = size;
  Tensor total;
  for (int tap = 0; tap < method.taps(); ++tap) {
    Integers indices;
    std::vector<double> weights;
    for (int64_t place = 0; place < size; ++place) {
      const double at =
          method.source(static_cast<float>(place), from, static_cast<float>(size), scale);
      // On an input, every tap reads that one: a weight of 0 would make NaN of an infinite
      // neighbour.
      const bool is_on_input = at == std::floor(at);
      const double index = is_on_input ? at : method.first_tap(at, scale) + tap;
      indices.push_back(static_cast<int64_t>(std::clamp<double>(index, 0, from - 1)));
      weights.push_back(is_on_input ? 1.0 / method.taps() : method.weight(std::abs(at - index)));
    }
    const Tensor picked = take(x, tensor(indices), axis);
    if (method.taps() == 1) return picked;
    const Tensor factors = cast(tensor(weights, along), compute_dtype(x.dtype()));
    total = tap == 0 ? picked * factors : multiply_add(picked, factors, total);
  }
  return total;
}

Tensor resized(const Call& c) {
  const Method method(c);
  Tensor x = c[0];
  if (method.taps() > 1 && !is_float(x.dtype())) fail("it blends only floats, not {}", x.spec());
  const bool has_sizes = c.has(3) && c[3].numel() != 0;
  const auto given = c.opset < 9 ? c.get<std::vector<double>>("scales")
                                 : c[has_sizes      ? 3
                                     : c.opset < 11 ? 1
                                                    : 2]
                                       .to_vector<double>();
  const auto* listed = c.find<Integers>("axes");
  const Dims axes = listed != nullptr ? Dims(*listed) : all_axes(x.rank());
  if (std::ssize(given) != axes.size()) fail("its scales or sizes do not suit {}", x.spec());
  for (int i = 0; i < axes.size(); ++i) {
    const int axis = resolve_axis("Resize", axes[i], x.spec());
    const auto from = static_cast<float>(x.size(axis));
    const auto stated = static_cast<float>(given[i]);
    const float to = has_sizes ? stated : from * stated;
    if (to == from) continue;
    if (!(to >= 0) || to > longest_side || from == 0)
      fail("it cannot make {} items of {}", to, from);
    if (method.coordinates == "align_corners" && to != std::floor(to))
      fail("runtimes disagree on the corners of {} items; export it with sizes, not scales", to);
    x = resize_axis(x, axis, static_cast<int64_t>(to), has_sizes ? to / from : stated, method);
  }
  return x.shape() == c[0].shape() ? c[0] : cast(x, c[0].dtype());
}

}  // namespace

std::vector<Operator> resize_operators() {
  return {
      {"Upsample", 7, "scales mode=nearest|linear", resized, 1},
      {"Resize", 10,
       "mode=nearest|linear|cubic nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil "
       "coordinate_transformation_mode=half_pixel|pytorch_half_pixel|asymmetric|align_corners axes "
       "cubic_coeff_a exclude_outside=0 antialias=0 keep_aspect_ratio_policy=stretch "
       "extrapolation_value",
       resized, 1},
  };
}

}  // namespace tandem::onnx_format
