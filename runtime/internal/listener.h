// Who may listen to the dispatcher: any number of recorders (tapes), and below them one tracer.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "tandem/runtime/op.h"
#include "tandem/runtime/variable.h"

namespace tandem::detail {

/// Hears of each op after it has run. It listens on the thread that made it.
class Recorder : Pinned {
 public:
  virtual void record(const Op& op, Inputs inputs, const Attrs& attrs,
                      std::span<const Tensor> outputs) = 0;
  /// `value` has an identity that only this read of `variable` has.
  virtual void on_read(const Variable& variable, const Tensor& value) = 0;

  Recorder* older() const { return older_; }
  uint64_t serial() const { return serial_; }

  /// It may be asked for the gradient of its own gradient.
  const bool is_persistent;

 protected:
  explicit Recorder(bool is_persistent);
  virtual ~Recorder() { stop_listening(); }
  void start_listening();
  void stop_listening();

 private:
  uint64_t serial_;
  Recorder* older_ = nullptr;
};

/// Takes ops and state changes in place of the executor.
class Tracer : Pinned {
 public:
  virtual ~Tracer() = default;

  virtual void apply(const Op& op, Inputs inputs, const Attrs& attrs,
                     std::span<Tensor> outputs) = 0;
  virtual Tensor specialize(const Tensor& argument) = 0;
  /// A tape inside the trace is to watch `tensor`.
  virtual void on_watch(const Tensor& tensor) = 0;
  virtual Tensor read(const Variable& variable) = 0;
  virtual void write(const Variable& variable, const Tensor& value) = 0;
  virtual bool read(const Switch& flag) = 0;
  virtual void write(const Switch& flag, bool value) = 0;

  std::string scope;  ///< The path of the open NameScopes.
};

}  // namespace tandem::detail
