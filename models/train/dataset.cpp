#include "tandem/models/train/dataset.h"

#include <cmath>
#include <numeric>

#include "tandem/ops/index.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/hash.h"
#include "tandem/runtime/internal/philox.h"

namespace tandem {
namespace {

class Transformed final : public Dataset {
 public:
  Transformed(DatasetPtr source, SampleTransform transform)
      : source_(std::move(source)), transform_(std::move(transform)) {}

  int64_t size() const override { return source_->size(); }
  Sample sample(int64_t index, const Generator& random) const override {
    return transform_(source_->sample(index, random), random);
  }
  std::string origin(int64_t index) const override { return source_->origin(index); }

 private:
  DatasetPtr source_;
  SampleTransform transform_;
};

class Subset final : public Dataset {
 public:
  Subset(DatasetPtr source, std::span<const int64_t> indices)
      : source_(std::move(source)), indices_(indices.begin(), indices.end()) {}

  int64_t size() const override { return std::ssize(indices_); }
  Sample sample(int64_t index, const Generator& random) const override {
    return source_->sample(indices_.at(index), random);
  }
  std::string origin(int64_t index) const override { return source_->origin(indices_.at(index)); }

 private:
  DatasetPtr source_;
  std::vector<int64_t> indices_;
};

bool are_alike(const Tensor& a, const Tensor& b) {
  return a.shape() == b.shape() && a.dtype() == b.dtype();
}

}  // namespace

Sample Dataset::batch(std::span<const int64_t> indices, uint64_t seed) const {
  TensorList inputs;
  TensorList targets;
  const Generator random;
  for (const int64_t index : indices) {
    random.seed(detail::hash_mix(seed, index));
    const auto [input, target] = sample(index, random);
    if (!inputs.empty() && (!are_alike(input, inputs[0]) || !are_alike(target, targets[0]))) {
      fail("{} is {} with a target of {}, but {} is {} with {}; give all samples one shape",
           origin(index), input.spec(), target.spec(), origin(indices[0]), inputs[0].spec(),
           targets[0].spec());
    }
    inputs.push_back(input);
    targets.push_back(target);
  }
  return {stack(inputs), stack(targets)};
}

std::string Dataset::origin(int64_t index) const { return fmt::format("sample {}", index); }

TensorDataset::TensorDataset(Tensor inputs, Tensor targets)
    : all_{std::move(inputs), std::move(targets)} {
  if (all_.input.rank() == 0 || all_.target.rank() == 0 || all_.target.size(0) != size()) {
    fail("TensorDataset: got inputs {} and targets {}; give both one row for each sample",
         all_.input.spec(), all_.target.spec());
  }
}

Sample TensorDataset::sample(int64_t index, const Generator& /*random*/) const {
  const DeviceScope beside(all_.input.device());
  return {take(all_.input, tensor(index)), take(all_.target, tensor(index))};
}

Sample TensorDataset::batch(std::span<const int64_t> indices, uint64_t /*seed*/) const {
  const DeviceScope beside(all_.input.device());
  const Tensor rows = tensor(indices);
  return {take(all_.input, rows), take(all_.target, rows)};
}

DatasetPtr transformed(DatasetPtr dataset, SampleTransform transform) {
  if (!dataset || !transform) fail("transformed: pass a dataset and a transform");
  return std::make_shared<Transformed>(std::move(dataset), std::move(transform));
}

DatasetSplit random_split(const DatasetPtr& dataset, double fraction, uint64_t seed) {
  const int64_t size = dataset ? dataset->size() : 0;
  if (!(fraction > 0) || fraction >= 1 || size < 2) {
    fail(
        "random_split: cannot hold out {} of {} sample(s); use more than 0 and less than 1 of 2 or "
        "more",
        fraction, size);
  }
  const int64_t held =
      std::clamp<int64_t>(std::llround(fraction * static_cast<double>(size)), 1, size - 1);
  const std::vector<int64_t> order = permutation(size, seed);
  return {std::make_shared<Subset>(dataset, std::span(order).subspan(held)),
          std::make_shared<Subset>(dataset, std::span(order).first(held))};
}

// std::shuffle's order differs between standard libraries.
std::vector<int64_t> permutation(int64_t count, uint64_t seed) {
  std::vector<int64_t> order(std::max<int64_t>(count, 0));
  std::iota(order.begin(), order.end(), 0);
  for (uint64_t i = 1; i < order.size(); ++i) {
    const auto words = philox(seed, 0, i);
    std::swap(order[i], order[((uint64_t{words[0]} << 32U) | words[1]) % (i + 1)]);
  }
  return order;
}

}  // namespace tandem
