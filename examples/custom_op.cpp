// Two ops from outside the library: an elementwise one, and one with a kernel of its own.
#include <tandem/tandem.h>

#include <cmath>
#include <iostream>

namespace td = tandem;

namespace {

// A scalar function and a gradient are enough. It broadcasts, and fuses with its neighbours.
constinit const td::Op hypot_op = td::elementwise_op<2>(
    "hypot", [](auto a, auto b) { return std::hypot(a, b); },
    [](td::GradientCall& call) {
      for (const int i : {0, 1}) {
        call.give(i, [&] { return call.upstream() * call.input(i) / call.output(); });
      }
    });

td::Tensor hypot(const td::Tensor& a, const td::Tensor& b) { return td::apply(hypot_op, {a, b}); }

td::Tensor reverse(const td::Tensor& x);

std::vector<td::Spec> reverse_shape(const td::Signature& call) {
  const td::Spec& x = call.inputs[0];
  if (x.rank() != 1 || x.dtype() != td::f64)
    throw td::Error("reverse: got " + to_string(x) + "; pass an f64 vector");
  return {x.dense()};
}

td::KernelPtr prepare_reverse(const td::KernelRequest& request) {
  const int64_t count = request.inputs[0].numel();
  const int64_t stride = request.inputs[0].strides()[0];
  return td::make_kernel([=](const td::Buffers& buffers) {
    for (int64_t i = 0; i < count; ++i)
      buffers.out<double>()[count - 1 - i] = buffers.in<double>(0)[i * stride];
  });
}

constinit const td::Op reverse_op{
    .name = "reverse",
    .shape = reverse_shape,
    .gradient = [](td::GradientCall& call) { call.set(0, reverse(call.upstream())); },
    .reads = td::reads_nothing,
    .kernels = {prepare_reverse}};

td::Tensor reverse(const td::Tensor& x) { return td::apply(reverse_op, {x}); }

}  // namespace

int main() {
  const auto function = [](const std::vector<td::Tensor>& x) {
    return 2 * hypot(x[0], reverse(x[0]));
  };
  const std::vector inputs{td::tensor({3.0, 4.0})};
  td::check_gradients(function, inputs);

  const auto traced = td::trace(function);
  const td::Tensor result = traced(inputs);
  std::cout << result << " from " << traced.stats().plan.kernels << " kernels\n";
  return td::all(result == 10).item<bool>() && traced.stats().plan.kernels == 2 ? 0 : 1;
}
