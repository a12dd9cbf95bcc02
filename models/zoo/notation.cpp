#include "tandem/models/zoo/internal/notation.h"

#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/join.h"

namespace tandem::zoo::notation {
namespace {

using namespace nn;

struct Composite : Module<Composite> {
  enum class Kind : uint8_t { chain, join, sum };

  explicit Composite(Kind kind) : kind(kind) {}

  void members(Members& m) {
    for (auto& [name, part] : parts) m(name, part);
  }

  Tensor forward(Tensor x) const {
    if (kind == Kind::chain) {
      for (const auto& [name, part] : parts) x = part(x);
      return x;
    }
    TensorList outputs;
    for (const auto& [name, part] : parts) outputs.push_back(part(x));
    if (kind == Kind::join) return concat(outputs, 1);
    for (size_t i = 1; i < outputs.size(); ++i) outputs[0] += outputs[i];
    return outputs[0];
  }

  Kind kind;
  std::vector<std::pair<std::string, AnyModule>> parts;
};

Layer composite(Composite::Kind kind, std::vector<Layer> layers) {
  return {[kind, layers = std::move(layers)](int64_t& channels) -> AnyModule {
    Composite made(kind);
    const int64_t in = channels;
    int64_t total = 0;
    for (const Layer& layer : layers) {
      if (kind != Composite::Kind::chain) channels = in;
      made.parts.emplace_back(layer.name.value_or(std::to_string(made.parts.size())),
                              layer.make(channels));
      total += channels;
    }
    if (kind == Composite::Kind::join) channels = total;
    return made;
  }};
}

struct Mapped : Module<Mapped> {
  explicit Mapped(std::function<Tensor(const Tensor&)> function) : function(std::move(function)) {}
  Tensor forward(const Tensor& x) const { return function(x); }

  std::function<Tensor(const Tensor&)> function;
};

Conv2d conv_layer(int64_t in, int64_t out, Size2d kernel, int64_t groups, const ConvStyle& style) {
  Conv2d layer(in, out, kernel,
               {.stride = style.stride,
                .padding = style.padding.value_or(0),
                .groups = groups,
                .bias = false,
                .init = style.init,
                .same_padding = !style.padding});
  if (style.bias) layer.bias.emplace(init::constant({out}, 0, f32));
  return layer;
}

template <auto Pool>
Layer pool(int64_t size, int64_t stride, Padding padding) {
  return mapped([=](const Tensor& x) {
    const Size2d image{x.size(2), x.size(3)};
    return Pool(x, size, {stride, padding.value_or(same_padding(image, size, stride)), false});
  });
}

}  // namespace

AnyModule build(const Layer& layer, int64_t channels) { return layer.make(channels); }

Layer named(std::string name, Layer layer) { return {std::move(layer.make), std::move(name)}; }

Layer chain(std::vector<Layer> layers) {
  return composite(Composite::Kind::chain, std::move(layers));
}

Layer repeat(int64_t times, const Layer& layer) { return chain(std::vector(times, layer)); }

Layer joined(std::vector<Layer> branches) {
  return composite(Composite::Kind::join, std::move(branches));
}

Layer summed(std::vector<Layer> branches) {
  return composite(Composite::Kind::sum, std::move(branches));
}

Layer conv(int64_t filters, Size2d kernel, const ConvStyle& style) {
  return {[=](int64_t& channels) -> AnyModule {
    return conv_layer(std::exchange(channels, filters), filters, kernel, 1, style);
  }};
}

// He's scale, because Glorot's would count every channel in a filter's fan out.
Layer depthwise(int64_t kernel, int64_t stride, Padding padding) {
  return {[=](int64_t& channels) -> AnyModule {
    return conv_layer(channels, channels, kernel, channels,
                      {.stride = stride, .padding = padding, .init = init::he_normal});
  }};
}

Layer separable(int64_t filters, int64_t kernel, int64_t stride) {
  return chain({depthwise(kernel, stride), conv(filters, 1)});
}

Layer dense(int64_t units) {
  return {[=](int64_t& channels) -> AnyModule {
    Linear layer(std::exchange(channels, units), units,
                 {.bias = false, .init = init::glorot_uniform});
    layer.bias.emplace(init::constant({units}, 0, f32));
    return layer;
  }};
}

Layer norm(const BatchNormOptions& options) {
  return {[=](int64_t& channels) -> AnyModule { return BatchNorm(channels, options); }};
}

Layer dropout(double rate) {
  return {[=](int64_t&) -> AnyModule { return Dropout(rate); }};
}

Layer mapped(std::function<Tensor(const Tensor&)> function) {
  return {[function = std::move(function)](int64_t&) -> AnyModule { return Mapped(function); }};
}

Layer identity() { return chain({}); }

Layer relu() { return mapped(ReLU::forward); }

Layer max_pool(int64_t size, int64_t stride, Padding padding) {
  return pool<max_pool2d>(size, stride, padding);
}

Layer avg_pool(int64_t size, int64_t stride, Padding padding) {
  return pool<avg_pool2d>(size, stride, padding);
}

Layer global_avg_pool() { return mapped(GlobalAvgPool2d::forward); }

AnyModule classifier(const Layer& features, int64_t classes) {
  return build(chain({named("features", features), global_avg_pool(), named("fc", dense(classes))}),
               3);
}

}  // namespace tandem::zoo::notation
