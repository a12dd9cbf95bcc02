// Formatting of runtime types with fmt, and `fail`, the one way the library throws.
#pragma once

#include <fmt/format.h>

#include "tandem/runtime/error.h"
#include "tandem/runtime/spec.h"

namespace tandem {

namespace detail {
/// What a trace cannot do ahead of time, though the same program may run well op by op.
class NeedsEager : public Error {
 public:
  using Error::Error;
};
}  // namespace detail

template <class Thrown = Error, class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(fmt::format_string<const Args&...> format,
                                                 const Args&... arguments) {
  throw Thrown(fmt::format(format, arguments...));
}

/// It takes no width or alignment: fmt's code for those is half of a small source's object file.
struct FormatWithToString {
  static constexpr auto parse(fmt::format_parse_context& context) { return context.begin(); }
  static auto format(const auto& value, fmt::format_context& context) {
    return fmt::format_to(context.out(), "{}", to_string(value));
  }
};

}  // namespace tandem

template <>
struct fmt::formatter<tandem::DType> : tandem::FormatWithToString {};
template <>
struct fmt::formatter<tandem::Dims> : tandem::FormatWithToString {};
template <>
struct fmt::formatter<tandem::Spec> : tandem::FormatWithToString {};
