#include "tandem/ops/cuda/compiler.h"

#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <filesystem>
#include <memory>
#include <vector>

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

// The newest that NVRTC knows, of those whose code this GPU can run.
int known_architecture(int architecture) {
  int count = 0;
  check(nvrtcGetNumSupportedArchs(&count), "nvrtcGetNumSupportedArchs");
  std::vector<int> known(count);
  check(nvrtcGetSupportedArchs(known.data()), "nvrtcGetSupportedArchs");
  std::erase_if(known, [&](int other) { return other > architecture; });
  if (known.empty())
    fail("cuda: the GPU is an sm_{}, which this NVRTC no longer supports; build with an older CUDA",
         architecture);
  return std::ranges::max(known);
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

  const int known = known_architecture(architecture);
  const bool is_ptx = known != architecture;
  const std::string target =
      fmt::format("--gpu-architecture={}_{}", is_ptx ? "compute" : "sm", known);
  // No fused multiply-add unless written as one, so that fusion changes no rounding.
  const std::array options{target.c_str(), "--std=c++17", "--fmad=false",
                           "--device-as-default-execution-space"};
  size_t size = 0;
  if (const nvrtcResult result = nvrtcCompileProgram(program, options.size(), options.data());
      result != NVRTC_SUCCESS) {
    check(nvrtcGetProgramLogSize(program, &size), "nvrtcGetProgramLogSize");
    std::string log(size, '\0');
    check(nvrtcGetProgramLog(program, log.data()), "nvrtcGetProgramLog");
    fail("cuda: a kernel does not compile for sm_{} ({}):\n  {}", architecture,
         nvrtcGetErrorString(result), log.c_str());
  }
  check((is_ptx ? nvrtcGetPTXSize : nvrtcGetCUBINSize)(program, &size), "measuring the code");
  std::string code(size, '\0');
  check((is_ptx ? nvrtcGetPTX : nvrtcGetCUBIN)(program, code.data()), "fetching the code");
  return code;
}

}  // namespace tandem::cuda_backend
