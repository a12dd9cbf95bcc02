// The processes that train one model together. docs/distributed.md is the manual.
#pragma once

#include <atomic>
#include <memory>
#include <string_view>

#include "tandem/runtime/variable.h"

namespace tandem {
namespace detail {
class Collective;
class DeviceGroup;
}  // namespace detail

/// Every rank makes the same calls in the same order, from one thread at a time. If one makes
/// another call, or has ended, all the others throw; none waits for ever.
class Communicator {
 public:
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator();

  int rank() const { return place_.rank; }
  int size() const { return place_.size; }
  /// Among the ranks on this machine, as for choosing a GPU.
  int local_rank() const { return place_.local_rank; }

  /// Each tensor's sum over the ranks, with the same bits on all. Those of one dtype are sent
  /// together. One that is undefined on every rank stays so, and otherwise counts as zeros. It has
  /// no gradient. It can be traced, and then the same ones must be undefined on all ranks. On a GPU
  /// it goes through NCCL.
  TensorList all_reduce(TensorSpan tensors) const;

  /// Rank 0's tensor, in place of one of that shape and dtype. It cannot be traced.
  Tensor broadcast(const Tensor& tensor) const;

  /// Whether every rank passed the same text.
  bool all_equal(std::string_view text) const;

  /// Of the tensors that this rank has given to the calls above.
  int64_t bytes_sent() const { return bytes_sent_; }

  /// Ends every rank at once.
  virtual void abort(int status) const = 0;

 protected:
  struct Place {
    int rank, size, local_rank;
  };
  explicit Communicator(Place place);

  /// The transport: replaces `count` elements of host memory with their sums. Integers wrap.
  virtual void sum(void* values, int64_t count, DType dtype) const = 0;

  /// As the transport ends: waits until the other ranks have ended too, or have been told of this
  /// one.
  void leave() const;

 private:
  friend class detail::Collective;

  /// The number of ranks that are leaving, and whether all named the same `call`.
  std::pair<int64_t, bool> meet(uint64_t call, bool is_leaving) const;

  Place place_;
  /// Each reduction reads and writes it, so that no executor drops, merges or reorders one.
  Variable turn_;
  mutable std::atomic<int64_t> bytes_sent_ = 0;
  mutable std::atomic<bool> is_broken_ = false;
  mutable std::unique_ptr<detail::DeviceGroup> device_group_;
};

/// The processes that `mpiexec` started, or else this one alone. It loads tandem::mpi if the
/// program did not link it, and starts and ends MPI unless the program has started it. Where ranks
/// share cores, its first caller's thread count becomes its share of them, unless one was set.
const Communicator& mpi_world();

/// Whether a launcher such as `mpiexec` or `srun` started this process, and does not say that it is
/// the only one. It reads the environment, and loads nothing.
bool is_mpi_launched();

}  // namespace tandem
