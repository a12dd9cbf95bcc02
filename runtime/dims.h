#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <span>
#include <string>
#include <vector>

namespace tandem {

inline constexpr int max_rank = 8;

/// One integer per axis, stored inline: a shape, strides or a list of axes.
/// Growing past max_rank throws.
class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  Dims(const std::vector<int64_t>& values) : Dims(std::span(values.data(), values.size())) {}
  explicit Dims(std::span<const int64_t> values) {
    for (const int64_t value : values) push_back(value);
  }

  static Dims filled(int size, int64_t value) {
    Dims result;
    for (int i = 0; i < size; ++i) result.push_back(value);
    return result;
  }

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  /// Unchecked. Tensor::size takes a negative axis; this does not.
  int64_t operator[](int64_t axis) const { return values_[axis]; }
  int64_t& operator[](int64_t axis) { return values_[axis]; }
  int64_t back() const { return values_[size_ - 1]; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return values_.data() + size_; }
  int64_t* begin() { return values_.data(); }
  int64_t* end() { return values_.data() + size_; }

  void push_back(int64_t value) {
    if (size_ == max_rank) throw_too_many_axes();
    values_[size_++] = value;
  }
  void insert(int axis, int64_t value) {
    push_back(value);
    for (int i = size_ - 1; i > axis; --i) values_[i] = values_[i - 1];
    values_[axis] = value;
  }
  void erase(int axis) {
    --size_;
    for (int i = axis; i < size_; ++i) values_[i] = values_[i + 1];
  }

  friend bool operator==(const Dims& a, const Dims& b) {
    if (a.size_ != b.size_) return false;
    for (int axis = 0; axis < a.size_; ++axis) {
      if (a[axis] != b[axis]) return false;
    }
    return true;
  }

 private:
  [[noreturn]] static void throw_too_many_axes();

  int size_ = 0;
  std::array<int64_t, max_rank> values_{};
};

using Shape = Dims;
/// Steps between neighbours, in elements. Never negative.
using Strides = Dims;

/// Formats as `[2,3]`.
std::string to_string(const Dims& dims);
std::ostream& operator<<(std::ostream& stream, const Dims& dims);

}  // namespace tandem
