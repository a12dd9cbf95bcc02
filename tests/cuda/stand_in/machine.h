// A stand-in for the calls that the back end makes to NVIDIA's libraries, so that it can be tested
// on the host. It is not a GPU, and its times mean nothing. It is strict where a GPU is:
// - Device addresses are made up, so the host crashes if it reads one.
// - Work runs only when something waits for it.
// - A call that the documentation forbids fails, and its error text says why.
#pragma once

#include <cuda_runtime_api.h>
#include <library_types.h>

#include <functional>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

namespace stand_in {

inline constexpr int gpu_count = 2;
inline constexpr size_t memory_limit = size_t{4} << 30U;

inline void require(bool condition, const char* rule) {
  if (!condition) throw std::logic_error(rule);
}

std::recursive_mutex& mutex();
std::string& last_refusal();

/// Runs the body of a call, and turns a broken rule into the status `refused`.
template <class Status, class Body>
Status answer(Status refused, const Body& body) {
  const std::scoped_lock lock(mutex());
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return Status{};
    } else {
      return body();
    }
  } catch (const std::logic_error& error) {
    last_refusal() = error.what();
    return refused;
  }
}

bool is_device_address(const void* address);

/// The host memory behind `bytes` of a live block of the current GPU.
std::byte* memory_at(const void* address, size_t bytes);

/// The same for a kernel's parameter, which may also point into pinned memory.
void* reachable(const void* address);

/// A kernel's launch, with its parameters as they are now.
std::function<void()> launch_of(const cudaKernelNodeParams& launch);

void forbid_in_capture();
void require_live(cudaStream_t stream);

/// Queues `work`, or records it if the stream is capturing. Afterwards, the ends of the blocks that
/// `memory_at` has found since the last call are checked for stray writes.
void enqueue(cudaStream_t stream, std::function<void()> work, bool is_launch = false);

/// For tests.
struct Counts {
  int64_t launches, convolutions, copies, captures, replays, updates, mallocs;
  int64_t waits, event_waits;  // For all of a stream's work, and for an event.
  int64_t compilations, loads;
  int64_t wide_accesses;  // Each move of 16 bytes counts its source and its target.
};
Counts& counts();

/// Of all streams: what is queued, and what that was when a thread last began to wait.
int64_t queued_work();
int64_t queued_at_last_wait();

/// Makes it refuse to update a recorded launch, as some driver might.
inline bool refuses_updates = false;

/// Elements of f16, bf16, f32 or f64 memory.
struct Elements {
  cudaDataType type;
  std::byte* data;

  static size_t size_of(cudaDataType type);
  double get(int64_t index) const;
  void set(int64_t index, double value) const;
};

/// What a tensor core sees of an f32.
double rounded_to_tf32(double value);

}  // namespace stand_in
