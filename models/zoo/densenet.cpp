#include "tandem/models/zoo/densenet.h"

#include "tandem/models/zoo/internal/notation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::zoo {
namespace {

using namespace notation;

Layer he_conv(int64_t filters, int64_t kernel, int64_t stride = 1, Padding padding = same) {
  return conv(filters, kernel, {.stride = stride, .padding = padding, .init = nn::init::he_normal});
}

// Batch norm, ReLU and `layer`.
Layer unit(const DenseNetOptions& options, const std::string& number, const Layer& layer) {
  return named("", chain({named("norm" + number, norm(options.norm)),
                          named("relu" + number, relu()), named("conv" + number, layer)}));
}

Layer dense_block(const DenseNetOptions& options, int64_t count) {
  const int64_t growth = options.growth_rate;
  std::vector<Layer> grown{unit(options, "2", he_conv(growth, 3)), dropout(options.dropout_rate)};
  if (options.bottleneck) grown.insert(grown.begin(), unit(options, "1", he_conv(4 * growth, 1)));
  std::vector<Layer> layers;
  for (int64_t i = 1; i <= count; ++i) {
    layers.push_back(
        named(fmt::format("denselayer{}", i), joined({identity(), named("", chain(grown))})));
  }
  return chain(layers);
}

Layer transition(const DenseNetOptions& options) {
  const Layer compress{[compression = options.compression](int64_t& channels) {
    const auto kept = static_cast<int64_t>(static_cast<double>(channels) * compression);
    if (kept < 1)
      fail("DenseNet: compression {} leaves none of {} channels", compression, channels);
    return he_conv(kept, 1).make(channels);
  }};
  return chain({unit(options, "", compress), named("pool", avg_pool(2, 2, valid))});
}

std::vector<int64_t> layer_counts(const DenseNetOptions& options) {
  const int64_t blocks = options.num_of_blocks;
  if (const auto* list = std::get_if<0>(&options.num_layers_in_each_block)) {
    if (std::ssize(*list) != blocks || std::ranges::min(*list) < 0)
      fail("DenseNet: num_layers_in_each_block needs a count of 0 or more for each of {} blocks",
           blocks);
    return *list;
  }
  int64_t count = std::get<1>(options.num_layers_in_each_block);
  if (count == -1) {
    if (blocks != 3 || options.depth_of_model < 4 || (options.depth_of_model - 4) % 3 != 0) {
      fail(
          "DenseNet: num_layers_in_each_block -1 needs 3 blocks and a depth of 3n + 4, not {} and "
          "{}",
          blocks, options.depth_of_model);
    }
    count = (options.depth_of_model - 4) / (options.bottleneck ? 6 : 3);
  } else if (count < 1) {
    fail("DenseNet: num_layers_in_each_block is {}; use a list, a positive number or -1", count);
  }
  return std::vector(blocks, count);
}

Layer network(const DenseNetOptions& options) {
  if (options.num_of_blocks < 1 || options.growth_rate < 1 || options.output_classes < 1)
    fail("DenseNet: num_of_blocks, growth_rate and output_classes must be 1 or more");
  if (!(options.compression > 0) || options.compression > 1)
    fail("DenseNet: compression is {}; use more than 0, up to 1", options.compression);
  const auto stem_padding = [&](int64_t all) { return options.symmetric_stem ? all : same; };
  const int64_t stem = 2 * options.growth_rate;
  std::vector<Layer> features{named("conv0", he_conv(stem, 3))};
  if (options.pool_initial) {
    features = {named("conv0", he_conv(stem, 7, 2, stem_padding(3))),
                named("norm0", norm(options.norm)), named("relu0", relu()),
                named("pool0", max_pool(3, 2, stem_padding(1)))};
  }
  int block = 0;
  for (const int64_t count : layer_counts(options)) {
    if (block > 0)
      features.push_back(named(fmt::format("transition{}", block), transition(options)));
    features.push_back(named(fmt::format("denseblock{}", ++block), dense_block(options, count)));
  }
  features.push_back(named(fmt::format("norm{}", block + 1), norm(options.norm)));
  const Layer body = named("features", chain(features));
  if (!options.include_top) return chain({body, relu()});
  return chain(
      {body, relu(), global_avg_pool(), named("classifier", dense(options.output_classes))});
}

DenseNet application(int64_t depth, int64_t growth, std::vector<int64_t> blocks, int64_t classes,
                     const nn::BatchNormOptions& norm = {.eps = 1.001e-5, .momentum = 0.01}) {
  return DenseNet({.depth_of_model = depth,
                   .growth_rate = growth,
                   .output_classes = classes,
                   .num_layers_in_each_block = std::move(blocks),
                   .weight_decay = 0,
                   .pool_initial = true,
                   .symmetric_stem = true,
                   .norm = norm});
}

}  // namespace

DenseNet::DenseNet(const DenseNetOptions& options)
    : options(options), layers(build(network(options), 3)) {}

Tensor DenseNet::forward(const Tensor& images) const {
  if (options.data_format == DataFormat::channels_first) return layers(images);
  const Tensor y = layers(transpose(images, {0, 3, 1, 2}));
  return options.include_top ? y : transpose(y, {0, 2, 3, 1});
}

Tensor DenseNet::regularization_loss() const {
  Tensor total;
  for (const Variable& parameter : parameters()) {
    if (parameter.spec().rank() != 4) continue;
    const Tensor squares = sum(square(cast(parameter, f32)));
    total = total.defined() ? total + squares : squares;
  }
  return total * options.weight_decay;
}

DenseNet densenet121(int64_t classes) { return application(121, 32, {6, 12, 24, 16}, classes); }
DenseNet densenet161(int64_t classes) { return application(161, 48, {6, 12, 36, 24}, classes, {}); }
DenseNet densenet169(int64_t classes) { return application(169, 32, {6, 12, 32, 32}, classes); }
DenseNet densenet201(int64_t classes) { return application(201, 32, {6, 12, 48, 32}, classes); }

}  // namespace tandem::zoo
