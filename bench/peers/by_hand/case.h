// What a hand-written program reads and writes.
#pragma once

#include <tandem/models/io/safetensors.h>
#include <tandem/ops/create.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

/// The inputs that `bench run --save-case` wrote, and room for the outputs.
class Case {
 public:
  Case(const char* path, int threads, int64_t batch) : threads(threads), batch(batch) {
    const auto stored = tandem::load_safetensors(path).tensors;
    for (const auto& [name, values] : stored)
      (name.starts_with("input.") ? inputs_ : expected_).push_back(values);
    // Tandem's memory, so that both sides have the same pages.
    for (const tandem::Tensor& values : expected_) outputs_.push_back(tandem::zeros_like(values));
  }

  template <class T = float>
  const T* input(int index) const {
    return static_cast<const T*>(inputs_[index].data());
  }
  template <class T = float>
  T* output(int index) const {
    return static_cast<T*>(const_cast<void*>(outputs_[index].data()));
  }

  /// The worst output's largest difference from Tandem's, over its largest magnitude.
  double error() const {
    double worst = 0;
    for (size_t i = 0; i < outputs_.size(); ++i) {
      worst = std::max(
          worst, expected_[i].dtype() == tandem::f64 ? error_of<double>(i) : error_of<float>(i));
    }
    return worst;
  }

  const int threads;
  const int64_t batch;

 private:
  template <class T>
  double error_of(size_t index) const {
    const std::span<const T> expected = expected_[index].span<T>();
    const T* actual = output<T>(index);
    T error = 0;
    T largest = 0;
    for (size_t i = 0; i < expected.size(); ++i) {
      if (!std::isfinite(actual[i])) return 1;
      error = std::max(error, std::abs(actual[i] - expected[i]));
      largest = std::max(largest, std::abs(expected[i]));
    }
    return error / largest;
  }

  std::vector<tandem::Tensor> inputs_, expected_, outputs_;
};
