// All our kernels are CUDA source that NVRTC compiles on first use, so building needs no nvcc.
#pragma once

#include <span>
#include <string>

namespace tandem::cuda_backend {

/// A kernel that runs `body` on its parameter `p`, of type `params`. It may use one `file` of
/// device/, besides those that all share.
struct KernelSource {
  std::string file, params, body;

  friend auto operator<=>(const KernelSource&, const KernelSource&) = default;
};

/// One unit that holds all the kernels, each under the `kernel_name` of its index. A kernel's
/// second parameter is null, or points to a word that halts it if it is not 0.
std::string program_source(std::span<const KernelSource> kernels);
std::string kernel_name(size_t index);

/// All that `compile`'s result depends on, but for the source.
std::string compiler_setup(int architecture);

/// A cubin for an architecture such as 90. For one that NVRTC does not know, it is PTX for the
/// newest before it, which the driver compiles on loading. It needs no GPU or driver.
std::string compile(const std::string& source, int architecture);

}  // namespace tandem::cuda_backend
