// The fields of a plain struct, which C++20 can count and bind but not list.
#pragma once

#include <tuple>
#include <type_traits>

namespace tandem::detail {

struct AnyField {
  template <class T>
  operator T() const;
};

template <class T, class... Fields>
consteval int field_count() {
  if constexpr (requires { T{Fields()..., AnyField()}; }) {
    return field_count<T, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

template <class T>
concept PlainStruct = std::is_class_v<T> && std::is_aggregate_v<T> && field_count<T>() <= 16 &&
                      (field_count<T>() > 0 || std::is_empty_v<T>);

/// A tuple of references.
template <PlainStruct T>
auto fields_of([[maybe_unused]] const T& value) {
#define TANDEM_FIELDS(count, ...)              \
  if constexpr (field_count<T>() == (count)) { \
    const auto& [__VA_ARGS__] = value;         \
    return std::tie(__VA_ARGS__);              \
  }
  if constexpr (field_count<T>() == 0) return std::tuple();
  TANDEM_FIELDS(1, a)
  TANDEM_FIELDS(2, a, b)
  TANDEM_FIELDS(3, a, b, c)
  TANDEM_FIELDS(4, a, b, c, d)
  TANDEM_FIELDS(5, a, b, c, d, e)
  TANDEM_FIELDS(6, a, b, c, d, e, f)
  TANDEM_FIELDS(7, a, b, c, d, e, f, g)
  TANDEM_FIELDS(8, a, b, c, d, e, f, g, h)
  TANDEM_FIELDS(9, a, b, c, d, e, f, g, h, i)
  TANDEM_FIELDS(10, a, b, c, d, e, f, g, h, i, j)
  TANDEM_FIELDS(11, a, b, c, d, e, f, g, h, i, j, k)
  TANDEM_FIELDS(12, a, b, c, d, e, f, g, h, i, j, k, l)
  TANDEM_FIELDS(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  TANDEM_FIELDS(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
  TANDEM_FIELDS(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
  TANDEM_FIELDS(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
#undef TANDEM_FIELDS
}

}  // namespace tandem::detail
