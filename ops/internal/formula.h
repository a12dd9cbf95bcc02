// The definition of a built-in elementwise op, from its formula and its gradient.
#pragma once

#include "tandem/ops/internal/promotion.h"
#include "tandem/ops/internal/registry.h"
#include "tandem/ops/internal/routines.h"

namespace tandem::formulas {

/// With no rule, the op is flat. Under UBSan, a pointer cannot be tested for null in a constant.
struct Gradient {
  ReadsByInput reads = reads_nothing;
  std::optional<GradientRule> rule = {};
};

/// For an op of one input, whose gradient is `Derivative{}(upstream, input)`.
template <class Derivative>
constexpr Gradient from_input(Derivative /*derivative*/) {
  return {{reads_input(0)},
          [](GradientCall& call) { call.set(0, Derivative{}(call.upstream(), call.input(0))); }};
}

/// The same for `Derivative{}(upstream, output)`.
template <class Derivative>
constexpr Gradient from_output(Derivative /*derivative*/) {
  return {{reads_output()},
          [](GradientCall& call) { call.set(0, Derivative{}(call.upstream(), call.output())); }};
}

enum class Takes : uint8_t { floats, numbers };

/// What few ops need.
struct Extras {
  const char* expression = nullptr;  ///< For a GPU, if it is a primitive or has a fallback.
  std::optional<ShapeRule> shape = {};
  detail::Traits::Kind kind = detail::Traits::Kind::other;
  const char* attribute_names = "";
};

template <class Formula, Takes Types, size_t... Index>
struct Forms {
  /// Calls `visit(T{})` with the type that `dtype` computes in. A bool is the byte 0 or 1.
  static auto visit_element(DType dtype, const auto& visit) {
    if constexpr (Types == Takes::numbers) {
      if (dtype == i64) return visit(int64_t{});
      if (dtype == i8) return visit(int8_t{});
      if (!is_float(dtype)) return dtype == i32 ? visit(int32_t{}) : visit(uint8_t{});
    }
    return dtype == f64 ? visit(double{}) : visit(float{});
  }

  static Routine routine(DType input, DType /*output*/) {
    return visit_element(input, []<class T>(T) { return Loop<Formula, T, Index...>::widest(); });
  }

  [[gnu::cold]] static int record(detail::Program& program, std::span<const int> operands,
                                  DType dtype) {
    recording = {&program, dtype};
    return visit_element(dtype, [&]<class T>(T) {
      return Formula{}(Number<T, Form::recorded>(std::in_place, operands[Index])...).held;
    });
  }

  static Tensor sample(const Op& op, const TensorList& x) {
    if constexpr (sizeof...(Index) == 2) return detail::apply_arithmetic(op, x[0], x[1]);
    if constexpr (sizeof...(Index) == 1 && Types == Takes::floats)
      return detail::apply_to_floats(op, x[0]);
    return apply(op, {x[Index]...});
  }
};

/// An op of `Arity` inputs that broadcasts, fuses, and runs on every device.
template <size_t Arity, Takes Types = Takes::floats, class Formula>
constexpr Op elementwise(const char* name, Formula /*formula*/, Gradient gradient = {},
                         Extras extras = {}) {
  using Own = decltype([]<size_t... Index>(std::index_sequence<Index...>) {
    return Forms<Formula, Types, Index...>();
  }(std::make_index_sequence<Arity>()));
  constexpr std::array vectors{"vector", "vector vector", "vector vector vector",
                               "vector vector vector vector"};
  const ShapeRule usual =
      Types == Takes::floats ? detail::float_numeric_shape : detail::numeric_shape;
  return {.name = name,
          .attribute_names = extras.attribute_names,
          .shape = extras.shape.value_or(usual),
          .elementwise = true,
          .stops_gradient = !gradient.rule,
          .traits = {.kind = extras.kind},
          .gradient = gradient.rule.value_or(nullptr),
          .reads = gradient.reads,
          .routine = Own::routine,
          .expression = extras.expression,
          .formula = extras.expression == nullptr || is_partial<Formula> ? Own::record : nullptr,
          .sample = {vectors[Arity - 1], Own::sample}};
}

}  // namespace tandem::formulas
