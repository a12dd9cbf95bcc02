// Fetching memory that will be needed next, a little at a time while the arithmetic runs. It is
// only a hint, and may reach past its tensor.
#pragma once

#include <algorithm>
#include <array>

#include "tandem/runtime/internal/rounding.h"

namespace tandem::cpu_backend {

/// One run of cache lines.
class Upcoming {
 public:
  static constexpr int64_t line = 64;

  Upcoming() = default;
  template <class T>
  Upcoming(const T* first, int64_t count)
      : address_(reinterpret_cast<const char*>(first)),
        lines_(ceil_div(count * int64_t{sizeof(T)}, line)) {}

  /// A smaller tensor is probably in a cache, where fetching ahead only costs time.
  static bool pays_for(int64_t elements) { return elements >= 2 << 20; }

  const char* address() const { return address_; }
  int64_t lines() const { return lines_; }

  /// Splits off up to this many of the lines that are left.
  Upcoming take(int64_t lines) {
    const Upcoming first(address_, std::min(lines, lines_) * line);
    address_ += first.lines_ * line;
    lines_ -= first.lines_;
    return first;
  }

  /// Fetches up to this many of them.
  void fetch(int64_t lines) {
    for (; lines > 0 && lines_ > 0; --lines, --lines_, address_ += line)
      __builtin_prefetch(address_, 0, 2);
  }

 private:
  const char* address_ = nullptr;
  int64_t lines_ = 0;
};

/// All that a task fetches, in the order given, spread evenly over its multiply-adds.
class Lookahead {
 public:
  explicit Lookahead(int64_t multiply_adds = 0) { restart(multiply_adds); }

  /// Forgets what is left.
  void restart(int64_t multiply_adds) {
    count_ = next_ = 0;
    current_ = {};
    lines_ = 0;
    multiply_adds_ = std::max<int64_t>(multiply_adds, 1);
  }

  /// Rows of `length` elements that lie `pitch` apart. Only the first few such blocks count.
  template <class T>
  void add(const T* first, int64_t rows, int64_t length, int64_t pitch) {
    if (rows <= 0 || length <= 0 || count_ == blocks_.size()) return;
    if (pitch == length) length *= std::exchange(rows, 1);
    blocks_[count_] = {Upcoming(first, length), rows, pitch * int64_t{sizeof(T)}};
    lines_ += rows * blocks_[count_++].row.lines();
  }
  void add(Upcoming run) { add(run.address(), 1, run.lines() * Upcoming::line, 0); }

  /// The lines that are due in this much of the work.
  int64_t lines_for(int64_t multiply_adds) const {
    return lines_ == 0 ? 0 : ceil_div(lines_ * multiply_adds, multiply_adds_);
  }

  /// Up to this many lines that lie together.
  Upcoming take(int64_t lines) {
    if (current_.lines() == 0 && next_ != count_) {
      Rows& block = blocks_[next_];
      current_ = block.row;
      block.row = {current_.address() + block.pitch, current_.lines() * Upcoming::line};
      if (--block.rows == 0) ++next_;
    }
    return current_.take(lines);
  }

  void fetch(int64_t lines) {
    while (lines > 0) {
      Upcoming run = take(lines);
      lines = run.lines() == 0 ? 0 : lines - run.lines();
      run.fetch(run.lines());
    }
  }

 private:
  struct Rows {
    Upcoming row;
    int64_t rows, pitch;
  };

  std::array<Rows, 6> blocks_;
  size_t count_ = 0, next_ = 0;
  Upcoming current_;
  int64_t lines_ = 0;
  int64_t multiply_adds_ = 1;
};

}  // namespace tandem::cpu_backend
