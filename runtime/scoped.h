// For the classes that act while they live.
#pragma once

#include <type_traits>
#include <utility>

namespace tandem::detail {

/// The base of a class that can be neither copied nor moved.
struct Pinned {
  Pinned() = default;
  Pinned(const Pinned&) = delete;
  Pinned& operator=(const Pinned&) = delete;
};

/// Gives `place` another value while it lives.
template <class T>
class Override : Pinned {
 public:
  Override(T& place, std::type_identity_t<T> value)
      : place_(&place), before_(std::exchange(place, value)) {}
  ~Override() { *place_ = before_; }

  const T& before() const { return before_; }

 private:
  T* place_;
  T before_;
};

}  // namespace tandem::detail
