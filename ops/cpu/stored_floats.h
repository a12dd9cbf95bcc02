// Loads and stores of any float dtype, as vectors of the type that it computes in. It is included
// in place of vectors.h.
#include "tandem/ops/cpu/vectors.h"
#include "tandem/runtime/dtype.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu_backend::HWY_NAMESPACE {

/// The type that a stored float computes in.
template <class Stored>
using Computed = std::conditional_t<std::is_class_v<Stored>, float, Stored>;

/// Elsewhere, Highway's own conversion to f16 does not round as Half does.
inline constexpr bool converts_f16 =
    HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON;

template <class D, class Stored>
HWY_INLINE hn::Vec<D> load_floats(D d, const Stored* source) {
  if constexpr (std::is_same_v<Stored, BFloat16>) {
    const auto bits = hn::LoadU(hn::Rebind<uint16_t, D>(), &source->bits);
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<D>(), bits)));
  } else if constexpr (std::is_same_v<Stored, Half> && converts_f16) {
    return hn::PromoteTo(d, hn::LoadU(hn::Rebind<hwy::float16_t, D>(),
                                      reinterpret_cast<const hwy::float16_t*>(source)));
  } else if constexpr (std::is_same_v<Stored, Half>) {
    std::array<float, hn::MaxLanes(D())> wide;
    std::copy_n(source, wide.size(), wide.begin());
    return hn::LoadU(d, wide.data());
  } else {
    return hn::LoadU(d, source);
  }
}

/// Rounds as a cast does.
template <class D, class Stored>
HWY_INLINE void store_floats(hn::Vec<D> x, D d, Stored* target) {
  if constexpr (std::is_same_v<Stored, BFloat16>) {
    const hn::RebindToSigned<D> words;
    const hn::Rebind<int16_t, D> halves;
    const auto bits = hn::BitCast(words, x);
    const auto is_odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
    const auto rounded =
        hn::IfThenElse(hn::RebindMask(words, hn::IsNaN(x)), hn::Or(bits, hn::Set(words, 0x400000)),
                       hn::Add(hn::Add(bits, hn::Set(words, 0x7fff)), is_odd));
    hn::StoreU(hn::DemoteTo(halves, hn::ShiftRight<16>(rounded)), halves,
               reinterpret_cast<int16_t*>(target));
  } else if constexpr (std::is_same_v<Stored, Half> && converts_f16) {
    const hn::Rebind<hwy::float16_t, D> halves;
    hn::StoreU(hn::DemoteTo(halves, x), halves, reinterpret_cast<hwy::float16_t*>(target));
  } else if constexpr (std::is_same_v<Stored, Half>) {
    std::array<float, hn::MaxLanes(D())> wide;
    hn::StoreU(x, d, wide.data());
    for (const float value : wide) *target++ = Half(value);
  } else {
    hn::StoreU(x, d, target);
  }
}

template <class From, class To>
HWY_INLINE void convert_floats(const From* source, To* target, int64_t count) {
  constexpr hn::ScalableTag<Computed<From>> d;
  constexpr int64_t step = hn::MaxLanes(d);
  int64_t i = 0;
  for (; i + step <= count; i += step) store_floats(load_floats(d, source + i), d, target + i);
  for (; i < count; ++i) target[i] = static_cast<To>(source[i]);
}

/// Calls `visitor.template operator()<Stored>()` with the element type of a float dtype.
template <class Visitor>
auto visit_stored_float(DType dtype, const Visitor& visitor) {
  if (dtype == f16) return visitor.template operator()<Half>();
  if (dtype == bf16) return visitor.template operator()<BFloat16>();
  return dtype == f64 ? visitor.template operator()<double>()
                      : visitor.template operator()<float>();
}

}  // namespace tandem::cpu_backend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
