#include "tandem/ops/rotary.h"

#include <cmath>

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/create.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/join.h"
#include "tandem/ops/math.h"
#include "tandem/ops/view.h"

namespace tandem {
namespace {

constexpr const char* name = "rotary_embedding";

Tensor angles_of(const Tensor& first, int64_t count, const Tensor& frequencies) {
  if (!is_integer(first.dtype()) || (first.rank() > 1 && first.numel() != 1) || count < 0) {
    fail("{}: got {} position(s) from {}; start from one integer, or one for each row of the batch",
         name, count, first.spec());
  }
  if (!is_float(frequencies.dtype()) || frequencies.rank() != 1)
    fail("{}: the frequencies are {}; pass a float for each pair", name, frequencies.spec());
  const DeviceScope beside(frequencies.device());
  const Tensor starts = reshape(first.to(frequencies.device()), {first.numel(), 1, 1});
  const Tensor positions = starts + expand_dims(arange(count), 1);
  return cast(positions, compute_dtype(frequencies.dtype())) * frequencies;
}

void require_heads(const Tensor& x) {
  detail::require_float(name, x.spec());
  if (x.rank() != 4)
    fail("{}: got {}; reshape it to [batch,heads,positions,width]", name, x.spec());
}

}  // namespace

Tensor rotary_frequencies(int64_t width, double base) {
  if (width < 0 || width % 2 != 0 || !std::isfinite(base) || base <= 0) {
    fail(
        "rotary_frequencies: got a width of {} and a base of {}; use an even width and a positive "
        "base",
        width, base);
  }
  return 1 / pow(base, cast(arange(0, width, 2), f32) / width);
}

Rotation::Rotation(const Tensor& first, int64_t count, const Tensor& frequencies)
    : Rotation(angles_of(first, count, frequencies)) {}

Rotation::Rotation(const Tensor& angles) : Rotation(cos(angles), sin(angles)) {}

Rotation::Rotation(const Tensor& cos, const Tensor& sin) {
  if (cos.shape() != sin.shape() || cos.rank() < 2 || cos.rank() > 3 || !is_float(cos.dtype()) ||
      !is_float(sin.dtype())) {
    fail(
        "{}: the cosines are {} and the sines {}; pass floats, both [positions,pairs] or both "
        "[batch,positions,pairs]",
        name, cos.spec(), sin.spec());
  }
  const Shape shape{cos.rank() == 3 ? cos.size(0) : 1, 1, cos.size(-2), 1, cos.size(-1)};
  const Tensor cosines = reshape(detail::widened(cos), shape);
  const Tensor sines = reshape(detail::widened(sin), shape);
  of_first_ = concat({cosines, sines}, 3);
  of_second_ = concat({-sines, cosines}, 3);
}

// Each half is broadcast over both halves of the result, so no concat is needed to join them.
Tensor rotary_embedding(const Tensor& x, const Rotation& rotation) {
  require_heads(x);
  const int64_t rows = rotation.of_first_.size(0);
  const int64_t count = rotation.of_first_.size(2);
  const int64_t pairs = rotation.of_first_.size(4);
  if ((rows != 1 && rows != x.size(0)) || count != x.size(2) || 2 * pairs > x.size(3)) {
    fail(
        "{}: angles for {} row(s), {} position(s) and {} pair(s) do not suit {}, which is "
        "[batch,heads,positions,width]",
        name, rows, count, pairs, x.spec());
  }
  const auto half = [&](int64_t begin) {
    return expand_dims(slice(x, 3, begin, begin + pairs), 3);
  };
  const Tensor turned =
      multiply_add(half(0), rotation.of_first_, half(pairs) * rotation.of_second_);
  const Tensor result = flatten(cast(turned, x.dtype()), 3);
  return 2 * pairs == x.size(3) ? result : concat({result, slice(x, 3, 2 * pairs, x.size(3))}, 3);
}

Tensor rotary_embedding(const Tensor& x, const Tensor& first, const Tensor& frequencies) {
  require_heads(x);
  return rotary_embedding(x, Rotation(first, x.size(2), frequencies));
}

}  // namespace tandem
