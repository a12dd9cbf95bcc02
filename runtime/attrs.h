#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <span>
#include <type_traits>

#include "tandem/runtime/dims.h"
#include "tandem/runtime/error.h"

namespace tandem {

/// An op's static arguments: a few 64-bit words, compared bit by bit. A value that changes from
/// call to call belongs in an input, because each new Attrs prepares a new kernel.
class Attrs {
 public:
  static constexpr int capacity = 16;

  constexpr Attrs() = default;
  Attrs(std::initializer_list<int64_t> words) : Attrs(std::span(words.begin(), words.size())) {}
  Attrs(const Dims& dims) : Attrs(std::span(dims.begin(), dims.end())) {}
  explicit Attrs(std::span<const int64_t> words) : size_(static_cast<int>(words.size())) {
    if (words.size() > capacity) throw Error("an op takes at most 16 attribute words");
    std::copy_n(words.data(), size_, words_.data());
  }

  /// From a struct whose fields are all int64_t, double or pointers, so that it has no padding.
  template <class T>
  static Attrs of(const T& fields) {
    static_assert(std::is_trivially_copyable_v<T> && alignof(T) == 8 &&
                  sizeof(T) <= sizeof(words_));
    Attrs attrs;
    attrs.size_ = sizeof(T) / 8;
    std::memcpy(attrs.words_.data(), &fields, sizeof(T));
    return attrs;
  }

  template <class T>
  T as() const {
    static_assert(std::is_trivially_copyable_v<T> && sizeof(T) <= sizeof(words_));
    T fields;
    std::memcpy(static_cast<void*>(&fields), words_.data(), sizeof(T));
    return fields;
  }

  std::span<const int64_t> words() const { return {words_.data(), static_cast<size_t>(size_)}; }
  Dims dims() const { return Dims(words()); }
  int64_t operator[](int index) const { return words_[index]; }
  int64_t& operator[](int index) { return words_[index]; }

  friend bool operator==(const Attrs& a, const Attrs& b) {
    return a.size_ == b.size_ &&
           (a.size_ == 0 ||
            std::equal(a.words_.data(), a.words_.data() + a.size_, b.words_.data()));
  }

 private:
  int size_ = 0;
  std::array<int64_t, capacity> words_{};
};

inline constexpr Attrs no_attrs;

}  // namespace tandem
