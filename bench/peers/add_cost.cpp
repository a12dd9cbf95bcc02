// The cost of a one-element add, alone and with its backward pass, in Tandem and in libtorch. Both
// run in this process, in alternating rounds. Each line is JSON: a name, then our median seconds
// and theirs.
#include <ATen/ATen.h>
#include <tandem/tandem.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <stdexcept>
#include <vector>

namespace td = tandem;

namespace {

float value_of(const td::Tensor& tensor) { return tensor.item<float>(); }
float value_of(const at::Tensor& tensor) { return tensor.item<float>(); }

double seconds_per_call(const auto& call, int calls, float expected) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < calls; ++i) call();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  if (value_of(call()) != expected) throw std::runtime_error("wrong result");
  return elapsed.count() / calls;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void race(const char* name, const auto& ours, const auto& theirs, int calls, float expected) {
  std::vector<double> our_times;
  std::vector<double> their_times;
  for (int round = 0; round < 31; ++round) {
    our_times.push_back(seconds_per_call(ours, calls, expected));
    their_times.push_back(seconds_per_call(theirs, calls, expected));
  }
  std::printf("[\"%s\", %g, %g]\n", name, median(our_times), median(their_times));
}

}  // namespace

int main() {
  const td::Tensor a = td::tensor({1.0F});
  const td::Tensor b = td::tensor({2.0F});
  {
    const c10::InferenceMode fastest_without_gradients;
    const at::Tensor torch_a = at::full({1}, 1.0F);
    const at::Tensor torch_b = at::full({1}, 2.0F);
    race("add", [&] { return a + b; }, [&] { return torch_a + torch_b; }, 10000, 3);
  }

  const auto traced = td::trace([](const td::Tensor& x, const td::Tensor& y) { return x + y; });
  std::vector<double> times(101);
  for (double& time : times) time = seconds_per_call([&] { return traced(a, b); }, 5000, 3);
  std::printf("[\"traced add\", %g]\n", median(times));

  const td::Variable w{a};
  const at::Tensor torch_w = at::full({1}, 1.0F).requires_grad_();
  const at::Tensor torch_b = at::full({1}, 2.0F);
  const auto ours = [&] {
    td::Tape tape;
    return tape.gradient(w + b, w);
  };
  race(
      "add and backward", ours,
      [&] { return torch::autograd::grad({torch_w + torch_b}, {torch_w})[0]; }, 2000, 1);
}
