// `chain` as one hand-written loop, compiled for this CPU: what fusion can reach at best. It takes
// worker.py's arguments and speaks its protocol.
#include <tandem/models/io/safetensors.h>
#include <tandem/ops/create.h>

#include <cmath>

#include "samples.h"

int main(int /*argc*/, char** argv) {
  const auto stored = tandem::load_safetensors(argv[5]).tensors;
  const int threads = std::stoi(argv[6]);
  const std::span<const float> input = stored.at("input.0").span<float>();
  const std::span<const float> expected = stored.at("output").span<float>();
  // Tandem's memory, so that both sides have the same pages.
  const tandem::Tensor result = tandem::zeros({std::ssize(input)});
  const float* x = input.data();
  auto* y = const_cast<float*>(result.span<float>().data());
  const auto call = [=, count = std::ssize(input)] {
#pragma omp parallel for simd num_threads(threads)
    for (int64_t i = 0; i < count; ++i)
      y[i] = (std::abs((std::max((x[i] * 1.5F) + 0.25F, 0.F) * x[i]) - 0.5F) * 0.75F) + x[i];
  };
  call();
  float error = 0;
  float largest = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error = std::max(std::abs(y[i] - expected[i]), error);
    largest = std::max(largest, std::abs(expected[i]));
  }
  std::cout << R"({"version": "-O3 -march=native", "max_rel_error": )" << error / largest << "}"
            << std::endl;
  for (double seconds = 0; std::cin >> seconds;) print_samples(call, seconds);
}
