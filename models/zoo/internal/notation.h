// Networks as their papers write them: a layer states its own width, and learns its input's when
// the whole is built. Defaults are Keras's.
#pragma once

#include <functional>

#include "tandem/models/nn/layers.h"
#include "tandem/models/nn/sequential.h"

namespace tandem::zoo::notation {

struct Layer {
  /// Takes the input's channels, and leaves the output's.
  std::function<nn::AnyModule(int64_t& channels)> make;
  /// Within its parent. By default, its position there.
  std::optional<std::string> name = std::nullopt;
};

nn::AnyModule build(const Layer& layer, int64_t channels);
Layer named(std::string name, Layer layer);

Layer chain(std::vector<Layer> layers);
Layer repeat(int64_t times, const Layer& layer);
/// Each branch gets the same input. Their outputs are joined along the channels, or added.
Layer joined(std::vector<Layer> branches);
Layer summed(std::vector<Layer> branches);

/// Without one, a window is padded as `same_padding` says.
using Padding = std::optional<Padding2d>;
inline constexpr Padding same = std::nullopt;
inline constexpr Padding valid = Padding2d(0);

inline constexpr nn::BatchNormOptions keras_norm{.eps = 1e-3, .momentum = 0.01};

struct ConvStyle {
  int64_t stride = 1;
  Padding padding = same;
  bool bias = false;
  nn::init::Initializer init = nn::init::glorot_uniform;
};

Layer conv(int64_t filters, Size2d kernel, const ConvStyle& style = {});
Layer depthwise(int64_t kernel, int64_t stride = 1, Padding padding = same);
/// Depthwise, then 1x1.
Layer separable(int64_t filters, int64_t kernel, int64_t stride = 1);
Layer dense(int64_t units);
Layer norm(const nn::BatchNormOptions& options = keras_norm);
Layer dropout(double rate);

/// For a function with no weights, which keeps the channels.
Layer mapped(std::function<Tensor(const Tensor&)> function);
Layer identity();
Layer relu();
/// Padding counts in neither.
Layer max_pool(int64_t size, int64_t stride, Padding padding);
Layer avg_pool(int64_t size, int64_t stride, Padding padding);
Layer global_avg_pool();

/// `features` of an RGB image, their average over the image, and the dense layer `fc`.
nn::AnyModule classifier(const Layer& features, int64_t classes);

}  // namespace tandem::zoo::notation
