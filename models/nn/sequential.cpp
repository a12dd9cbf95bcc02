#include "tandem/models/nn/sequential.h"

namespace tandem::nn {

Tensor AnyModule::forward(const std::vector<Tensor>& inputs) const {
  return only(holder_->call(inputs));
}

std::vector<Tensor> AnyModule::outputs(const Tensor& x) const {
  return holder_->call(std::vector{x});
}

Tensor AnyModule::only(const std::vector<Tensor>& outputs) {
  if (outputs.size() != 1) throw Error("the module has several outputs, where one is needed");
  return outputs[0];
}

Sequential::Sequential(std::initializer_list<AnyModule> layers) : layers(layers) {}

void Sequential::members(Members& m) { m("", layers); }

Tensor Sequential::forward(Tensor x) const {
  for (const AnyModule& layer : layers) x = layer(x);
  return x;
}

}  // namespace tandem::nn
