#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <memory>
#include <span>
#include <type_traits>

#include "tandem/runtime/error.h"
#include "tandem/runtime/key.h"

namespace tandem {
namespace detail {

/// An attribute that is more than words, such as a program. It never changes, so copies share it.
struct Payload {
  explicit Payload(Key key) : key(std::move(key)) {}
  virtual ~Payload() = default;
  /// For a printed graph. Each of its lines starts with a newline.
  virtual std::string text() const = 0;

  Key key;  ///< Its whole value, by which it is hashed and compared.
};

/// Any value that has a `key()` and a `text()`.
template <class T>
struct PayloadOf final : Payload {
  explicit PayloadOf(T given) : Payload(given.key()), value(std::move(given)) {}
  std::string text() const override { return value.text(); }

  T value;
};

}  // namespace detail

/// An op's static arguments: a few 64-bit words, compared bit by bit, and perhaps a payload. A
/// value that changes from call to call belongs in an input, as each new Attrs prepares a kernel.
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

  /// The same words, with `value` as the payload.
  template <class T>
  Attrs with(T value) const {
    Attrs attrs = *this;
    attrs.payload = std::make_shared<const detail::PayloadOf<T>>(std::move(value));
    return attrs;
  }

  /// The payload, or null unless it is a T.
  template <class T>
  const T* find() const {
    const auto* held = dynamic_cast<const detail::PayloadOf<T>*>(payload.get());
    return held != nullptr ? &held->value : nullptr;
  }

  Key key() const;

  friend bool operator==(const Attrs& a, const Attrs& b) {
    return a.size_ == b.size_ &&
           (a.size_ == 0 ||
            std::equal(a.words_.data(), a.words_.data() + a.size_, b.words_.data())) &&
           (a.payload == b.payload || (a.payload && b.payload && a.payload->key == b.payload->key));
  }

  std::shared_ptr<const detail::Payload> payload;

 private:
  int size_ = 0;
  std::array<int64_t, capacity> words_{};
};

extern const Attrs no_attrs;

}  // namespace tandem
