#include "tandem/ops/internal/primitives.h"

namespace tandem {

constinit const Op ops::fma{.name = "fma", .expression = "fma(a, b, c)"};
constinit const Op ops::copy_sign{.name = "copy_sign", .expression = "copysign(a, b)"};
constinit const Op ops::power_of_two{.name = "power_of_two", .expression = "power_of_two(a)"};
constinit const Op ops::exponent{.name = "exponent", .expression = "exponent_of(a)"};
constinit const Op ops::significand{.name = "significand", .expression = "significand_of(a)"};

int formulas::record(const Op& op, std::initializer_list<int> operands, bool gives_bool) {
  return recording.program->apply(op, operands, gives_bool ? boolean : recording.dtype);
}

}  // namespace tandem
