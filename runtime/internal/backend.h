// What the executors and the passes need of a device.
#pragma once

#include <functional>
#include <map>

#include "tandem/runtime/op.h"

namespace tandem {

namespace detail {

// These are in recorded_steps.h.
struct Survey;
class RecordedSteps;
class Verdict;

/// Runs the step of a graph that has this index.
using StepRunner = std::function<void(int)>;

/// One device in each of several processes.
class DeviceGroup {
 public:
  virtual ~DeviceGroup() = default;
  /// Queues a sum of dense memory over the ranks. `output` may be `input`.
  virtual void sum(const void* input, void* output, const Spec& spec) = 0;
};

}  // namespace detail

/// How each built-in op that is not elementwise is prepared.
using KernelTable = std::map<const Op*, PrepareKernel>;

/// A back end is never destroyed.
class Backend : detail::Pinned {
 public:
  struct Traits {
    int64_t alignment;  ///< Of every block, and of every workspace in an arena.
    /// A call returns once its work is queued, and a kernel that may fail waits for all before it.
    bool has_queue;
    /// Its image kernels keep channels innermost, and those with `reads_slice` take a few of them.
    bool is_channels_last;
  };

  explicit constexpr Backend(Traits traits) : traits(traits) {}

  virtual std::string name() const = 0;

  /// Null if it has no kernel for the op, which brings none of its own.
  virtual PrepareKernel kernel_for(const Op& op) const = 0;
  /// Whether its kernel for this call can run the call's prologue.
  virtual bool takes_prologue(const Signature& /*call*/) const { return false; }

  virtual MemoryStats memory_stats() = 0;
  virtual void reset_peak_memory() = 0;
  virtual void trim_memory_cache() = 0;
  virtual void fill(void* target, uint8_t byte, size_t bytes) = 0;
  /// Waits for its queue, if it has one.
  virtual void synchronize() {}

  const Traits traits;

 protected:
  ~Backend() = default;
};

/// Its memory is in allocator.cpp, and its kernels in ops/cpu/.
class Cpu final : public Backend {
 public:
  constexpr Cpu() : Backend({.alignment = 64, .has_queue = false, .is_channels_last = true}) {}

  std::string name() const override;
  PrepareKernel kernel_for(const Op& op) const override;
  bool takes_prologue(const Signature& call) const override;
  MemoryStats memory_stats() override;
  void reset_peak_memory() override;
  void trim_memory_cache() override;
  void fill(void* target, uint8_t byte, size_t bytes) override {
    std::fill_n(static_cast<uint8_t*>(target), bytes, byte);
  }
};

/// A device with its own memory. All its work goes through one queue, in the order of the calls,
/// from whichever thread.
class Accelerator : public Backend {
 public:
  static constexpr int64_t alignment = 256;

  Accelerator() : Backend({.alignment = alignment, .has_queue = true, .is_channels_last = false}) {}

  /// A block may be freed as soon as the last work on it is queued.
  virtual void* allocate(size_t bytes) = 0;
  virtual void deallocate(void* block, size_t bytes) noexcept = 0;

  /// `host` may change once this returns.
  virtual void upload(void* target, const void* host, size_t bytes) = 0;
  /// Waits for all the work before it.
  virtual void download(void* host, const void* source, size_t bytes) = 0;
  virtual void copy(void* target, const void* source, size_t bytes) = 0;
  /// A lasting address that holds `bits`, or null once too many have been asked for.
  virtual const void* constant(uint64_t bits) = 0;

  /// Calls `work`, waits, and gives the device's own seconds for what it queued.
  virtual double time(const std::function<void()>& work) = 0;

  /// How many of the op's first inputs a FusedReduction may compute. 0 if it cannot hold the op.
  virtual int fusible_operands(const Op& op) const = 0;
  /// The kernels that `prepare` makes are compiled as one program, when it returns.
  virtual void compile_together(const std::function<void()>& prepare) = 0;
  /// Runs a step of a graph.
  virtual detail::Survey survey(int step, const detail::StepRunner& run) = 0;
  /// Of steps [begin, end), which have run before, and do not allocate, transfer or wait.
  virtual std::unique_ptr<detail::RecordedSteps> record(int begin, int end,
                                                        const detail::StepRunner& run) = 0;
  virtual std::unique_ptr<detail::Verdict> new_verdict() = 0;

  /// Adds up bytes on the host, over the ranks.
  using HostSum = std::function<void(std::span<std::byte>)>;
  /// Every rank calls it at once.
  virtual std::unique_ptr<detail::DeviceGroup> join(int rank, int size,
                                                    const HostSum& sum_on_host) = 0;

 protected:
  ~Accelerator() = default;
};

/// These throw unless the device has been opened.
Backend& backend_of(Device device);
Accelerator& accelerator_of(Device device);

namespace detail {

/// Waits for every device that has been opened.
void synchronize_devices();

}  // namespace detail
}  // namespace tandem

/// The entry of tandem::cuda.
extern "C" tandem::Accelerator* tandem_open_cuda(int index);
