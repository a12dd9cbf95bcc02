// What the executors need of a device other than the CPU. All of a device's work goes through one
// queue, in the order of the calls, from whichever thread. A call returns once its work is queued.
#pragma once

#include <functional>

#include "tandem/runtime/allocator.h"
#include "tandem/runtime/kernel.h"

namespace tandem {

namespace detail {

/// One device in each of several processes.
class DeviceGroup {
 public:
  virtual ~DeviceGroup() = default;
  /// Queues a sum of dense memory over the ranks. `output` may be `input`.
  virtual void sum(const void* input, void* output, const Spec& spec) = 0;
};

}  // namespace detail

class Backend {
 public:
  /// Of every block, and of every workspace in an arena.
  static constexpr int64_t alignment = 256;

  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual std::string name() const = 0;

  /// A block may be freed as soon as the last work on it is queued.
  virtual void* allocate(size_t bytes) = 0;
  virtual void deallocate(void* block, size_t bytes) noexcept = 0;
  virtual MemoryStats memory_stats() = 0;
  virtual void reset_peak_memory() = 0;
  virtual void trim_memory_cache() = 0;

  /// `host` may change once this returns.
  virtual void upload(void* target, const void* host, size_t bytes) = 0;
  /// Waits for all the work before it.
  virtual void download(void* host, const void* source, size_t bytes) = 0;
  virtual void copy(void* target, const void* source, size_t bytes) = 0;
  virtual void fill(void* target, uint8_t byte, size_t bytes) = 0;
  /// A lasting address that holds `bits`, or null once too many have been asked for.
  virtual const void* constant(uint64_t bits) = 0;

  virtual void synchronize() = 0;
  /// Calls `work`, waits, and gives the device's own seconds for what it queued.
  virtual double time(const std::function<void()>& work) = 0;
  /// Records what `work` queues without running it, and gives a function that queues it all at
  /// once. `work` may not allocate, transfer or wait, and has run before.
  virtual std::function<void()> capture(const std::function<void()>& work) = 0;

  /// Adds up bytes on the host, over the ranks.
  using HostSum = std::function<void(std::span<std::byte>)>;
  /// Every rank calls it at once.
  virtual std::unique_ptr<detail::DeviceGroup> join(int rank, int size,
                                                    const HostSum& sum_on_host) = 0;

  /// For any op that has an Op::expression.
  virtual KernelPtr prepare_elementwise(const KernelRequest& request) = 0;
};

/// Throws unless the device has been opened.
Backend& backend_of(Device device);

namespace detail {

/// Waits for every device that has been opened.
void synchronize_devices();

}  // namespace detail
}  // namespace tandem

/// The entry of tandem::cuda. Its result is never destroyed.
extern "C" tandem::Backend* tandem_open_cuda(int index);
