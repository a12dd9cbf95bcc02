// All our kernels are CUDA source that NVRTC compiles on first use, so building needs no nvcc.
#pragma once

#include <string>

namespace tandem::cuda_backend {

/// The text of a file in device/, which the build embeds.
std::string_view device_source(std::string_view file);

/// A cubin for an architecture such as 90. For one that NVRTC does not know, it is PTX for the
/// newest before it, which the driver compiles on loading. It needs no GPU or driver.
std::string compile(const std::string& source, int architecture);

}  // namespace tandem::cuda_backend
