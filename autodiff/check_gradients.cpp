#include "tandem/autodiff/check_gradients.h"

#include <cmath>

#include "tandem/autodiff/tape.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/random.h"
#include "tandem/ops/reduce.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"

namespace tandem {

void check_gradients(const std::function<Tensor(const std::vector<Tensor>&)>& function,
                     const std::vector<Tensor>& inputs, const GradientCheckOptions& options) {
  std::vector<Tensor> point;
  point.reserve(inputs.size());
  for (const Tensor& input : inputs)
    point.push_back(is_float(input.dtype()) ? stop_gradient(cast(input, f64)) : input);
  // Unequal weights, because a plain sum hides errors that cancel, as all of softmax's would.
  const auto scalar = [&](const std::vector<Tensor>& arguments) {
    const Tensor output = function(arguments);
    const DeviceScope beside(output.device());
    return sum(output * (rand(output.shape(), f64, Generator(1)) + 0.5));
  };

  for (size_t index = 0; index < point.size(); ++index) {
    if (point[index].dtype() != f64) continue;
    Tape tape;
    tape.watch(point[index]);
    const std::vector<double> taped =
        tape.gradient(scalar(point), point[index]).to_vector<double>();
    for (size_t element = 0; element < taped.size(); ++element) {
      const auto nudged = [&](double by) {
        std::vector<double> values = point[index].to_vector<double>();
        values[element] += by;
        std::vector<Tensor> arguments = point;
        arguments[index] = tensor(values, point[index].shape()).to(point[index].device());
        return scalar(arguments).item<double>();
      };
      const double expected = (nudged(options.step) - nudged(-options.step)) / (2 * options.step);
      if (!(std::abs(taped[element] - expected) <=
            options.tolerance * std::max(1.0, std::abs(expected)))) {
        fail(
            "check_gradients: for element {} of input {} ({}), the tape gives {} but finite "
            "differences give {}; fix the gradient rule, or move away from a kink",
            element, index, point[index].spec(), taped[element], expected);
      }
    }
  }
}

}  // namespace tandem
