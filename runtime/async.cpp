#include "tandem/runtime/async.h"

#include <chrono>
#include <cstring>

#include "tandem/runtime/internal/backend.h"
#include "tandem/runtime/internal/eager.h"
#include "tandem/runtime/internal/storage.h"
#include "tandem/runtime/internal/stream.h"

namespace tandem {
namespace detail {
namespace {

thread_local Stream* own_stream = nullptr;

// Going to sleep and being woken costs more than a small kernel, so each side looks for a while.
bool spin_until(const auto& is_done) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(20);
  while (!is_done()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
  }
  return true;
}

}  // namespace

Stream::Stream() : tasks_(max_tasks), worker_([this] { work(); }) { own_stream = this; }

Stream::~Stream() {
  drain();
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  has_work_.notify_one();
  worker_.join();
  own_stream = nullptr;
}

Stream* Stream::existing() { return own_stream; }

void Stream::enqueue(const char* name, const Kernel& kernel, Inputs inputs,
                     std::span<const Tensor> outputs, std::shared_ptr<const void> owner) {
  int64_t bytes = kernel.workspace_bytes;
  bool reads_borrowed = false;
  for (const TensorRef input : inputs) {
    if (input->impl().data == nullptr) throw_no_values(name, *input);
    bytes += buffer_of(*input).spec.bytes();
    reads_borrowed = reads_borrowed || buffer_of(*input).storage == Storage::borrowed;
  }
  for (const Tensor& output : outputs) bytes += output.spec().bytes();

  const uint64_t index = submitted_.load(std::memory_order_relaxed);
  if (index % 16 == 0 || bytes > 1 << 16)
    reclaim();  // Reading the worker's progress is a cache miss.
  // One task may always wait behind the running one, however large.
  while (index - reclaimed_ == max_tasks ||
         (queued_bytes_ + bytes > max_bytes && index - reclaimed_ > 1)) {
    wait_for(reclaimed_ + ((index - reclaimed_) / 2));
  }

  Task& task = tasks_[index % max_tasks];
  task.operands.reserve(inputs.size() + outputs.size());
  if (kernel.workspace_bytes != 0)
    task.workspace = allocate_tensor(Spec(u8, {kernel.workspace_bytes}, outputs[0].device()));
  for (const TensorRef input : inputs) task.operands.push_back(*input);
  for (const Tensor& output : outputs) {
    task.operands.push_back(output);
    output.impl().status.store(Status::pending, std::memory_order_relaxed);
  }
  task.name = name;
  task.kernel = &kernel;
  task.owner = std::move(owner);
  task.inputs = inputs.size();
  task.bytes = bytes;
  task.settings = context.settings;
  task.float_flags = float_flags_;
  queued_bytes_ += bytes;

  submitted_.store(index + 1);
  if (worker_sleeps_.load()) {
    const std::scoped_lock lock(mutex_);
    worker_sleeps_.store(false);
    has_work_.notify_one();
  }
  if (reads_borrowed) drain();  // The user may change that memory once the op returns.
}

void Stream::wait_for(uint64_t tasks) {
  const auto is_done = [&] { return completed_.load() >= tasks; };
  if (!spin_until(is_done)) {
    std::unique_lock lock(mutex_);
    wake_caller_at_.store(tasks);
    has_progress_.wait(lock, is_done);
  }
  reclaim();
}

void Stream::reclaim() {
  for (const uint64_t completed = completed_.load(); reclaimed_ < completed; ++reclaimed_) {
    Task& task = tasks_[reclaimed_ % max_tasks];
    if (task.error && !first_error_) first_error_ = task.error;
    task.error = nullptr;
    task.operands.clear();
    task.workspace = {};
    task.owner = nullptr;
    queued_bytes_ -= task.bytes;
    context.counts.kernels += task.kernels_run;
  }
}

void Stream::sync() {
  drain();
  if (first_error_) std::rethrow_exception(std::exchange(first_error_, nullptr));
}

void Stream::work() {
  std::fenv_t float_flags{};
  for (uint64_t next = 0;; ++next) {
    const auto has_task = [&] { return submitted_.load() > next; };
    if (!spin_until(has_task)) {
      std::unique_lock lock(mutex_);
      has_work_.wait(lock, [&] { return worker_sleeps_.store(true), has_task() || stopping_; });
      worker_sleeps_.store(false);
      if (stopping_) return;
    }
    Task& task = tasks_[next % max_tasks];
    if (std::memcmp(&float_flags, &task.float_flags, sizeof(float_flags)) !=
        0) {  // NOLINT(bugprone-suspicious-memory-comparison)
      float_flags = task.float_flags;
      std::fesetenv(&float_flags);
    }
    run(task);
    completed_.store(next + 1);
    if (wake_caller_at_.load() == next + 1) {
      const std::scoped_lock lock(mutex_);
      has_progress_.notify_one();
    }
  }
}

// A failed input throws its error again here, and so passes it on.
void Stream::run(Task& task) {
  const auto outputs = std::span(task.operands).subspan(task.inputs);
  context.settings = task.settings;
  context.counts.kernels = 0;
  try {
    const PoolVector<TensorRef> inputs(task.operands.begin(),
                                       task.operands.begin() + static_cast<ptrdiff_t>(task.inputs));
    run_kernel(task.name, *task.kernel, inputs, outputs,
               task.workspace.defined() ? task.workspace.impl().data : nullptr);
  } catch (...) {
    task.error = std::current_exception();
  }
  task.kernels_run = context.counts.kernels;
  for (const Tensor& output : outputs) {
    // NOLINTNEXTLINE(bugprone-throw-keyword-missing): kept for whoever reads the tensor
    if (task.error) output.impl().error = new std::exception_ptr(task.error);
    output.impl().status.store(task.error ? Status::failed : Status::ready);
    output.impl().status.notify_all();
  }
}

}  // namespace detail

AsyncScope::AsyncScope() {
  static thread_local detail::Stream stream;
  stream.adopt_float_flags();
  before_ = std::exchange(detail::context.stream, &stream);
}

AsyncScope::~AsyncScope() { detail::context.stream = before_; }

void sync() {
  if (detail::Stream* stream = detail::Stream::existing()) stream->sync();
  detail::synchronize_devices();
}

}  // namespace tandem
