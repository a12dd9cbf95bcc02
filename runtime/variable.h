#pragma once

#include <atomic>
#include <compare>
#include <cstdint>
#include <memory>
#include <vector>

#include "tandem/runtime/tensor.h"

namespace tandem {

/// A shared flag that steers host code, such as training against evaluation. A trace notes each
/// Switch that it read, and is reused only while they have those values.
class Switch {
 public:
  explicit Switch(bool value);

  bool get() const;
  void set(bool value) const;
  /// The value outside any trace, unnoticed by the tracer.
  bool peek() const { return state_->load(std::memory_order_relaxed); }

  friend std::strong_ordering operator<=>(const Switch&, const Switch&) = default;

 private:
  std::shared_ptr<std::atomic<bool>> state_;
};

namespace detail {

/// Holds something that is of no use once a certain Variable is gone.
class Dependent {
 public:
  virtual ~Dependent() = default;
  virtual void forget_variable(uint64_t id) = 0;
};

/// `value` in memory that a Variable may keep: laid out as `spec`, not the user's, and not a small
/// part of something larger.
Tensor storable_as(const Tensor& value, const Spec& spec);

struct VariableState : std::enable_shared_from_this<VariableState>, Pinned {
  VariableState(Tensor value, bool trainable);
  ~VariableState();

  /// Tells `dependent`, if it is still there, when the last handle has gone.
  void add_dependent(const std::weak_ptr<Dependent>& dependent);

  void store(Tensor storable) noexcept {
    value = std::move(storable);
    ++version;
  }

  Tensor value;  ///< Programs see only views of it, so its id means nothing.
  uint64_t version = 0;
  const uint64_t id;
  const Spec spec;
  const Switch trainable;

 private:
  std::vector<std::weak_ptr<Dependent>> dependents_;
};

}  // namespace detail

/// The only mutable thing: a shared handle to a dense tensor whose spec never changes. Copies name
/// the same Variable, which is why the writers are const. It has one writer or many readers.
class Variable {
 public:
  /// Only a float Variable can be trainable. Creating one inside a trace throws.
  explicit Variable(const Tensor& initial, bool trainable = true);
  explicit Variable(detail::VariableState& state) : state_(state.shared_from_this()) {}
  // No move: a handle is never empty.
  Variable(const Variable&) = default;
  Variable& operator=(const Variable&) = default;

  /// A snapshot, which later writes never change. No gradient reaches the tensor that was
  /// assigned. To a tape, every read of a trainable Variable is that Variable.
  Tensor value() const;
  operator Tensor() const { return value(); }
  /// Of a snapshot. To write, use `assign_slice`.
  Tensor operator[](int64_t index) const { return value()[index]; }
  Tensor operator[](const Tensor& indices) const { return value()[indices]; }

  /// `value` has this shape and dtype. The device and the memory order stay.
  void assign(const Tensor& value) const;

  /// Writes `values` from index `begin` of `axis` on. When no snapshot shares the buffer, it costs
  /// the size of `values`. `begin` is one integer, or one for each index of axis 0, if that is not
  /// `axis`. As a tensor, it lets one trace serve all.
  void assign_slice(int axis, const Tensor& begin, const Tensor& values) const;
  void assign_slice(int axis, int64_t begin, const Tensor& values) const;

  /// An independent Variable with this value. No data is copied.
  Variable clone() const;

  bool trainable() const { return state_->trainable.get(); }
  void set_trainable(bool trainable) const;

  const Spec& spec() const { return state_->spec; }
  const Shape& shape() const { return spec().shape(); }
  DType dtype() const { return spec().dtype(); }
  /// Never reused.
  uint64_t id() const { return state_->id; }
  /// Rises with every write.
  uint64_t version() const { return state_->version; }

  detail::VariableState& impl() const { return *state_; }

 private:
  std::shared_ptr<detail::VariableState> state_;
};

}  // namespace tandem
