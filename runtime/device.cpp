#include <atomic>
#include <mutex>

#include "tandem/runtime/internal/backend.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/plugin.h"

// Null unless the program has linked it.
#pragma weak tandem_open_cuda

namespace tandem {
namespace {

std::array<std::atomic<Accelerator*>, 256> gpus{};
std::atomic<int> gpus_end = 0;  // One past the last that is open.

}  // namespace

Device cuda(int index) {
  if (index < 0 || index >= std::ssize(gpus)) fail("cuda: there is no GPU {}; count from 0", index);
  if (gpus[index] == nullptr) {
    static std::mutex mutex;
    const std::scoped_lock lock(mutex);
    if (gpus[index] == nullptr) {
      gpus[index] = detail::plugin_entry(
          &tandem_open_cuda, "cuda", "tandem_open_cuda",
          "build Tandem where an NVIDIA driver, the CUDA toolkit and cuDNN are "
          "installed, and put their libraries on LD_LIBRARY_PATH")(index);
    }
    gpus_end = std::max(gpus_end.load(), index + 1);
  }
  return {DeviceKind::cuda, static_cast<uint8_t>(index)};
}

std::string to_string(Device device) {
  return device.is_cpu() ? "cpu" : fmt::format("cuda:{}", device.index);
}

std::string device_name(Device device) { return backend_of(device).name(); }

Backend& backend_of(Device device) {
  static constinit Cpu host;
  return device.is_cpu() ? static_cast<Backend&>(host) : accelerator_of(device);
}

Accelerator& accelerator_of(Device device) {
  Accelerator* backend = gpus[device.index].load(std::memory_order_acquire);
  if (backend == nullptr)
    fail("{} has no back end open; get a GPU from td::cuda", to_string(device));
  return *backend;
}

void detail::synchronize_devices() {
  for (int index = 0; index < gpus_end; ++index) {
    if (Accelerator* backend = gpus[index]) backend->synchronize();
  }
}

}  // namespace tandem
