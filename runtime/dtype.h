#pragma once

#include <array>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <type_traits>

#include "tandem/runtime/half.h"

namespace tandem {

/// Listed in promotion order.
enum class DType : uint8_t { boolean, u8, i8, i32, i64, f16, bf16, f32, f64 };
using enum DType;

inline constexpr std::array all_dtypes{boolean, u8, i8, i32, i64, f16, bf16, f32, f64};

constexpr bool is_float(DType dtype) { return dtype >= f16; }
constexpr bool is_integer(DType dtype) { return dtype != boolean && !is_float(dtype); }

constexpr int64_t size_of(DType dtype) {
  constexpr uint64_t sizes = 0x8'4228'4111;  // A digit for each dtype, so no table is read.
  return static_cast<int64_t>((sizes >> (4 * static_cast<unsigned>(dtype))) & 0xfU);
}

/// The dtype of a result from two tensors: the later one in DType's order. Neither 16-bit float
/// holds the other, so together they give f32; likewise u8 and i8 give i32.
constexpr DType promote_types(DType a, DType b) {
  if ((a == f16 && b == bf16) || (a == bf16 && b == f16)) return f32;
  if ((a == u8 && b == i8) || (a == i8 && b == u8)) return i32;
  return a < b ? b : a;
}

/// The dtype that arithmetic runs in: f32 for the 16-bit floats, otherwise the dtype itself.
constexpr DType compute_dtype(DType dtype) { return dtype == f16 || dtype == bf16 ? f32 : dtype; }

std::string to_string(DType dtype);
std::ostream& operator<<(std::ostream& stream, DType dtype);

template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, bool>) {
    return boolean;
  } else if constexpr (std::is_same_v<T, uint8_t>) {
    return u8;
  } else if constexpr (std::is_same_v<T, int8_t>) {
    return i8;
  } else if constexpr (std::is_integral_v<T> && std::is_signed_v<T> && sizeof(T) >= 4) {
    return sizeof(T) == 4 ? i32 : i64;
  } else if constexpr (std::is_same_v<T, Half>) {
    return f16;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return bf16;
  } else if constexpr (std::is_same_v<T, float>) {
    return f32;
  } else {
    static_assert(
        std::is_same_v<T, double>,
        "elements are bool, uint8_t, int8_t, int32_t, int64_t, Half, BFloat16, float or double");
    return f64;
  }
}

/// Calls `visitor.template operator()<T>()` with the element type of `dtype`.
template <class Visitor>
decltype(auto) visit_dtype(DType dtype, const Visitor& visitor) {
  switch (dtype) {
    case boolean: return visitor.template operator()<bool>();
    case u8: return visitor.template operator()<uint8_t>();
    case i8: return visitor.template operator()<int8_t>();
    case i32: return visitor.template operator()<int32_t>();
    case i64: return visitor.template operator()<int64_t>();
    case f16: return visitor.template operator()<Half>();
    case bf16: return visitor.template operator()<BFloat16>();
    case f32: return visitor.template operator()<float>();
    case f64: break;
  }
  return visitor.template operator()<double>();
}

}  // namespace tandem
