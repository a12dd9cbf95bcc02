// The queue between one thread and its async worker.
#pragma once

#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "tandem/runtime/op.h"

namespace tandem::detail {

class Stream {
 public:
  Stream();
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  /// This thread's stream, or null if it has never had one.
  static Stream* existing();

  /// `outputs` are fresh, and stay pending until the kernel has run. The kernel is in this thread's
  /// cache, or `owner` keeps it alive.
  void enqueue(const char* name, const Kernel& kernel, Inputs inputs,
               std::span<const Tensor> outputs, std::shared_ptr<const void> owner = nullptr);

  /// Later kernels run under this thread's present floating-point flags.
  void adopt_float_flags() { std::fegetenv(&float_flags_); }

  void drain() { wait_for(submitted_.load(std::memory_order_relaxed)); }
  /// Drains, then throws the first error since the last call.
  void sync();

 private:
  struct alignas(64) Task {
    const char* name;
    const Kernel* kernel;
    std::shared_ptr<const void> owner;
    TensorList operands;  // The inputs, then the outputs.
    Tensor workspace;  // The caller allocates it, so that too large a one fails before any assign.
    size_t inputs;
    int64_t bytes;
    Settings settings;
    std::fenv_t float_flags;
    int64_t kernels_run;
    std::exception_ptr error;
  };

  static constexpr uint64_t max_tasks = 1024;
  static constexpr int64_t max_bytes = int64_t{64} << 20;

  void wait_for(uint64_t tasks);
  void reclaim();
  void work();
  static void run(Task& task);

  std::vector<Task> tasks_;  // A ring.
  std::mutex mutex_;         // Only for sleeping.
  std::condition_variable has_work_, has_progress_;

  // The caller's alone. It also drops finished tasks' tensors, so that blocks return to its lists.
  uint64_t reclaimed_ = 0;
  int64_t queued_bytes_ = 0;
  std::fenv_t float_flags_{};
  std::exception_ptr first_error_;

  alignas(64) std::atomic<uint64_t> submitted_ = 0;
  alignas(64) std::atomic<uint64_t> completed_ = 0;
  alignas(64) std::atomic<uint64_t> wake_caller_at_ = 0;
  std::atomic<bool> worker_sleeps_ = false;
  bool stopping_ = false;
  std::thread worker_;
};

}  // namespace tandem::detail
