// Turns a traced function's arguments and results into flat lists, and back.
#pragma once

#include <cstring>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "tandem/graph/fields.h"
#include "tandem/runtime/variable.h"

namespace tandem::detail {

/// One item for each leaf or list, in order. For arguments, the items and the tensors' specs are
/// the trace key.
struct Flat {
  enum class Kind : uint8_t { tensor, variable, number, length };
  struct Item {
    Kind kind;
    uint8_t type;  ///< Tells apart numbers of different C++ types.
    int argument;
    uint64_t bits;

    friend bool operator==(const Item&, const Item&) = default;
  };

  PoolVector<Item> items;
  TensorList tensors;  ///< Only the defined ones.
  PoolVector<Variable> variables;
};

template <class T>
concept Number = (std::is_arithmetic_v<T> || std::is_enum_v<T>) && sizeof(T) <= 8;
template <class T>
concept TupleLike = requires { std::tuple_size<T>::value; };
/// A vector, string, set or map.
template <class T>
concept Container = requires(T container, typename T::value_type element) {
  container.insert(container.end(), element);
};
template <class T>
concept Optional = std::is_same_v<T, std::optional<typename T::value_type>>;

template <class T>
void flatten_into(Flat& flat, int argument, const T& value) {
  using enum Flat::Kind;
  if constexpr (std::is_same_v<T, Tensor>) {
    flat.items.push_back({tensor, 0, argument, value.defined()});
    if (value.defined()) flat.tensors.push_back(value);
  } else if constexpr (std::is_same_v<T, Variable>) {
    flat.items.push_back({variable, 0, argument, value.id()});
    flat.variables.push_back(value);
  } else if constexpr (Number<T>) {
    constexpr uint8_t type =
        (4 * sizeof(T)) + (2 * std::is_floating_point_v<T>)+std::is_signed_v<T>;
    uint64_t bits = 0;
    std::memcpy(&bits, &value, sizeof(T));
    flat.items.push_back({number, type, argument, bits});
  } else if constexpr (TupleLike<T>) {
    flat.items.push_back({length, 1, argument, std::tuple_size_v<T>});
    std::apply([&](const auto&... fields) { (flatten_into(flat, argument, fields), ...); }, value);
  } else if constexpr (Container<T>) {
    flat.items.push_back({length, 0, argument, value.size()});
    for (const typename T::value_type& element : value) flatten_into(flat, argument, element);
  } else if constexpr (Optional<T>) {
    flat.items.push_back({length, 0, argument, value.has_value()});
    if (value) flatten_into(flat, argument, *value);
  } else if constexpr (PlainStruct<T>) {
    flatten_into(flat, argument, fields_of(value));
  } else {
    static_assert(PlainStruct<T>,
                  "a traced function takes and returns Tensors, Variables, numbers, and standard "
                  "containers, tuples, optionals and plain structs of them; capture anything else. "
                  "A plain struct has no constructor, base or C array, and up to 16 fields");
  }
}

/// Rebuilds values from a Flat, in the order that they went in. It takes the tensors out.
class Unflattener {
 public:
  explicit Unflattener(Flat& flat) : flat_(&flat) {}

  template <class T>
  T next() {
    const uint64_t bits = flat_->items[item_++].bits;
    if constexpr (std::is_same_v<T, Tensor>) {
      return bits != 0 ? std::move(flat_->tensors[tensor_++]) : Tensor();
    } else if constexpr (std::is_same_v<T, Variable>) {
      return flat_->variables[variable_++];
    } else if constexpr (Number<T>) {
      T value;
      std::memcpy(&value, &bits, sizeof(T));
      return value;
    } else if constexpr (TupleLike<T>) {
      return [this]<size_t... Index>(std::index_sequence<Index...>) {
        return T{next<std::decay_t<std::tuple_element_t<Index, T>>>()...};
      }(std::make_index_sequence<std::tuple_size_v<T>>{});
    } else if constexpr (Container<T>) {
      T elements;
      if constexpr (requires { elements.reserve(bits); }) elements.reserve(bits);
      for (uint64_t i = 0; i < bits; ++i)
        elements.insert(elements.end(), next<typename T::value_type>());
      return elements;
    } else if constexpr (Optional<T>) {
      return bits != 0 ? T(next<typename T::value_type>()) : T();
    } else if constexpr (PlainStruct<T>) {
      return [this]<class... Field>(std::tuple<const Field&...>* /*fields*/) {
        return T{next<Field>()...};
      }(static_cast<decltype(fields_of(std::declval<T>()))*>(nullptr));
    }
  }

 private:
  Flat* flat_;
  size_t item_ = 0, tensor_ = 0, variable_ = 0;
};

}  // namespace tandem::detail
