#include "tandem/ops/cuda/compiler.h"

#include <dlfcn.h>
#include <nvrtc.h>

#include <filesystem>
#include <memory>

#include "tandem/runtime/internal/format.h"

namespace tandem::cuda_backend {
namespace {

void check(nvrtcResult result, const char* call) {
  if (result != NVRTC_SUCCESS) fail("cuda: {} failed: {}", call, nvrtcGetErrorString(result));
}

// NVRTC opens this library by name, and does not look beside itself.
bool preload_builtins() {
  int major = 0;
  int minor = 0;
  check(nvrtcVersion(&major, &minor), "nvrtcVersion");
  Dl_info nvrtc{};
  if (dladdr(reinterpret_cast<void*>(nvrtcVersion), &nvrtc) == 0) return false;
  const auto path = std::filesystem::path(nvrtc.dli_fname)
                        .replace_filename(fmt::format("libnvrtc-builtins.so.{}.{}", major, minor));
  return dlopen(path.c_str(), RTLD_NOW) != nullptr;
}

}  // namespace

std::string_view device_source(std::string_view file) {
  constexpr auto files = std::to_array<std::pair<std::string_view, std::string_view>>({
#include "device_sources.inc"
  });
  for (const auto& [name, text] : files) {
    if (name == file) return text;
  }
  fail("cuda: the build has no device source {}", file);
}

std::string compile(const std::string& source, int architecture) {
  [[maybe_unused]] static const bool has_builtins = preload_builtins();
  nvrtcProgram program = nullptr;
  check(nvrtcCreateProgram(&program, source.c_str(), "tandem.cu", 0, nullptr, nullptr),
        "nvrtcCreateProgram");
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> cleanup(&program,
                                                                              nvrtcDestroyProgram);

  // No fused multiply-add unless written as one, so that fusion changes no rounding.
  const std::string target = fmt::format("--gpu-architecture=sm_{}", architecture);
  const std::array options{target.c_str(), "--std=c++17", "--fmad=false",
                           "--device-as-default-execution-space"};
  size_t size = 0;
  if (const nvrtcResult result = nvrtcCompileProgram(program, options.size(), options.data());
      result != NVRTC_SUCCESS) {
    check(nvrtcGetProgramLogSize(program, &size), "nvrtcGetProgramLogSize");
    std::string log(size, '\0');
    check(nvrtcGetProgramLog(program, log.data()), "nvrtcGetProgramLog");
    fail("cuda: a kernel does not compile for sm_{} ({}):\n{}", architecture,
         nvrtcGetErrorString(result), log.c_str());
  }
  check(nvrtcGetCUBINSize(program, &size), "nvrtcGetCUBINSize");
  std::string cubin(size, '\0');
  check(nvrtcGetCUBIN(program, cubin.data()), "nvrtcGetCUBIN");
  return cubin;
}

}  // namespace tandem::cuda_backend
