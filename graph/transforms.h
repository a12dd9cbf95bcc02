// Functions from a function to another: derivatives, and maps over a batch. They compose with each
// other, with control flow and with td::trace. docs/transforms.md has the rules.
#pragma once

#include "tandem/graph/control.h"

namespace tandem {

/// For each argument of a vmap, the axis to map over, or `td::shared` to pass it whole.
using MappedAxes = std::vector<std::optional<int>>;
inline constexpr std::nullopt_t shared = std::nullopt;

namespace detail {

/// Each gives the function's result, and then the derivative.
std::pair<Flat, Flat> grad_flat(FlatFunction function, Flat x);
std::pair<Flat, Flat> jvp_flat(FlatFunction function, Flat x, const Flat& tangent);
std::pair<Flat, Flat> jacobian_flat(FlatFunction function, Flat x);
Flat vmap_flat(FlatFunction function, const Flat& arguments, const MappedAxes& axes);

/// The structure Y, with an X in place of each tensor.
template <class Y, class X>
struct Nested {
  static_assert(std::is_same_v<X, Tensor>,
                "for a Jacobian by a structure, return a tensor, or vectors and tuples of them");
  using Type = Y;
};
template <class X>
struct Nested<Tensor, X> {
  using Type = X;
};
template <template <class...> class List, class... Ys, class X>
  requires TupleLike<List<Ys...>>
struct Nested<List<Ys...>, X> {
  using Type = List<typename Nested<Ys, X>::Type...>;
};
template <class Y, class X>
struct Nested<std::vector<Y>, X> {
  using Type = std::vector<typename Nested<Y, X>::Type>;
};

/// `transform` of `function`, as a function of its first argument.
template <class Derivative, class Function, class X, class... Rest>
auto by_first(const auto& transform, Function& function, const X& x, const Rest&... rest) {
  auto of_first = [&](const X& first) { return function(first, rest...); };
  using Y = ValueOf<ResultOf<decltype(of_first), X>>;
  auto [y, derivative] = transform(flat_function_to<Y, X>(of_first), flatten_all(x));
  return std::pair{Unflattener(y).template next<Y>(),
                   Unflattener(derivative).template next<Derivative>()};
}

}  // namespace detail

// An argument or a result is a tensor, or any structure that td::trace takes. Derivatives are by
// the first argument, whose tensors must be floats; any others are passed on.

/// Gives `std::pair{value, gradient}`. `function` returns one float.
template <class Function>
auto value_and_grad(Function function) {
  return [function = std::move(function)]<class X>(const X& x, const auto&... rest) {
    using Own = detail::ValueOf<X>;
    return detail::by_first<Own, const Function, Own>(detail::grad_flat, function, x, rest...);
  };
}

template <class Function>
auto grad(Function function) {
  return [both = value_and_grad(std::move(function))](const auto&... arguments) {
    return both(arguments...).second;
  };
}

/// `std::pair{function(x), its derivative along tangent}`.
template <class Function, class X = std::vector<Tensor>>
auto jvp(Function function, const X& x, const detail::ValueOf<X>& tangent) {
  using Own = detail::ValueOf<X>;
  const auto along = [&](detail::FlatFunction flat, detail::Flat at) {
    return detail::jvp_flat(flat, std::move(at), detail::flatten_all(tangent));
  };
  return detail::by_first<detail::ValueOf<detail::ResultOf<Function, Own>>, Function, Own>(
      along, function, x);
}

/// The derivative of a result `y` by an argument `x` has the axes of `y`, and then those of `x`.
template <class Function>
auto jacobian(Function function) {
  return [function = std::move(function)]<class X, class... Rest>(const X& x, const Rest&... rest) {
    using Own = detail::ValueOf<X>;
    using Y = detail::ValueOf<detail::ResultOf<const Function, const Own, const Rest...>>;
    return detail::by_first<typename detail::Nested<Y, Own>::Type, const Function, Own>(
               detail::jacobian_flat, function, x, rest...)
        .second;
  };
}

template <class Function>
auto hessian(Function function) {
  return jacobian(grad(std::move(function)));
}

/// Calls `function` for each item along axis 0 of its arguments, or along `axes`, and stacks the
/// results along a new axis 0. Eagerly that is a loop. A graph runs each op on the whole batch.
template <class Function>
auto vmap(Function function, MappedAxes axes = {}) {
  return [function = std::move(function), axes = std::move(axes)]<class... Xs>(const Xs&... xs) {
    auto call = [&](const detail::ValueOf<Xs>&... items) { return function(items...); };
    using Y = detail::ValueOf<detail::ResultOf<decltype(call), detail::ValueOf<Xs>...>>;
    detail::Flat ys = detail::vmap_flat(detail::flat_function_to<Y, detail::ValueOf<Xs>...>(call),
                                        detail::flatten_all<detail::ValueOf<Xs>...>(xs...), axes);
    return detail::Unflattener(ys).next<Y>();
  };
}

}  // namespace tandem
