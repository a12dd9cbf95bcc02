// The queue between one thread and its async worker.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <vector>

#include "tandem/runtime/internal/float_mode.h"
#include "tandem/runtime/internal/threads.h"
#include "tandem/runtime/op.h"

namespace tandem::detail {

class Stream : Pinned {
 public:
  Stream();
  ~Stream();

  /// `outputs` are fresh, and stay pending until the kernel has run. The kernel is in this thread's
  /// cache, or `owner` keeps it alive.
  void enqueue(const char* name, const Kernel& kernel, Inputs inputs,
               std::span<const Tensor> outputs, std::shared_ptr<const void> owner = nullptr);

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
    FloatMode mode;
    int64_t kernels_run;
    std::exception_ptr error;
  };

  static constexpr uint64_t max_tasks = 1024;
  static constexpr int64_t max_bytes = int64_t{64} << 20;

  void wait_for(uint64_t tasks);
  void reclaim();
  void work();
  static void prepare_for_forks();
  static void run(Task& task);

  std::vector<Task> tasks_;  // A ring.

  // The caller's alone. It also drops finished tasks' tensors, so that blocks return to its lists.
  uint64_t reclaimed_ = 0;
  int64_t queued_bytes_ = 0;
  std::exception_ptr first_error_;

  alignas(64) std::atomic<uint64_t> submitted_ = 0;
  alignas(64) std::atomic<uint64_t> completed_ = 0;
  alignas(64) std::atomic<uint64_t> wake_caller_at_ = 0;
  Waiter for_task_, for_progress_;
  std::atomic<bool> is_stopping_ = false;
  std::thread worker_;  // Started by the first task, and again in a forked child.
};

}  // namespace tandem::detail
