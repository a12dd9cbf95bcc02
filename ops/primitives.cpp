#include "tandem/ops/internal/primitives.h"

#include "tandem/ops/internal/formula.h"

namespace tandem {

// Named here, because inside the definition of `ops::fma`, `fma` is the op.
constexpr auto exact_product_plus = [](auto a, auto b, auto c) { return fma(a, b, c); };
constinit const Op ops::fma =
    formulas::elementwise<3>("fma", exact_product_plus, {}, {.expression = "fma(a, b, c)"});
constinit const Op ops::at_least{.name = "at_least", .expression = "a < b ? b : a"};
constinit const Op ops::at_most{.name = "at_most", .expression = "a > b ? b : a"};
constinit const Op ops::copy_sign{.name = "copy_sign", .expression = "copysign(a, b)"};
constinit const Op ops::power_of_two{.name = "power_of_two", .expression = "power_of_two(a)"};
constinit const Op ops::exponent{.name = "exponent", .expression = "exponent_of(a)"};
constinit const Op ops::significand{.name = "significand", .expression = "significand_of(a)"};

int formulas::record(const Op& op, std::initializer_list<int> operands, bool gives_bool) {
  return recording.program->apply(op, operands, gives_bool ? boolean : recording.dtype);
}

}  // namespace tandem
