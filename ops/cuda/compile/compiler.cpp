#include "tandem/ops/cuda/compile/compiler.h"

#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <memory>
#include <set>
#include <vector>

#include "tandem/runtime/internal/format.h"

namespace tandem::cuda_backend {
namespace {

void check(nvrtcResult result, const char* call) {
  if (result != NVRTC_SUCCESS) fail("cuda: {} failed: {}", call, nvrtcGetErrorString(result));
}

std::string nvrtc_version() {
  int major = 0;
  int minor = 0;
  check(nvrtcVersion(&major, &minor), "nvrtcVersion");
  return fmt::format("{}.{}", major, minor);
}

// Empty if it is not known.
std::filesystem::path nvrtc_path() {
  Dl_info nvrtc{};
  return dladdr(reinterpret_cast<void*>(nvrtcVersion), &nvrtc) != 0 ? nvrtc.dli_fname : "";
}

// NVRTC opens this library by name, and does not look beside itself.
bool preload_builtins() {
  const auto path = nvrtc_path().replace_filename("libnvrtc-builtins.so." + nvrtc_version());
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

// No fused multiply-add unless written as one, so that fusion changes no rounding.
std::array<std::string, 4> options_for(int architecture) {
  const int known = known_architecture(architecture);
  return {fmt::format("--gpu-architecture={}_{}", known != architecture ? "compute" : "sm", known),
          "--std=c++17", "--fmad=false", "--device-as-default-execution-space"};
}

// The text of a file in device/, which the build embeds.
std::string_view device_source(std::string_view file) {
  constexpr auto files = std::to_array<std::pair<std::string_view, std::string_view>>({
#include "device_sources.inc"
  });
  for (const auto& [name, text] : files) {
    if (name == file) return text;
  }
  fail("cuda: the build has no device source {}", file);
}

// Each file has one, so that its names need not differ from another's.
std::string namespace_of(const std::string& file) {
  return file.empty() ? "tandem::cuda_backend"
                      : "tandem::cuda_backend::in_" + file.substr(0, file.find('.'));
}

}  // namespace

std::string kernel_name(size_t index) { return fmt::format("tandem_kernel_{}", index); }

std::string program_source(std::span<const KernelSource> kernels) {
  std::string text = fmt::format(
      "{}namespace tandem::cuda_backend {{\n{}{}}}\nusing namespace tandem::cuda_backend;\n",
      device_source("params.h"), device_source("common.cuh"), device_source("lanes.cuh"));
  std::set<std::string_view> included;
  for (size_t index = 0; const auto& [file, params, body] : kernels) {
    if (!file.empty() && included.insert(file).second)
      text += fmt::format("namespace {} {{\n{}}}\n", namespace_of(file), device_source(file));
    text += fmt::format(
        "extern \"C\" __global__ void __launch_bounds__(block_threads)\n"
        "{}(const __grid_constant__ {} p, const Int* halted) {{\n"
        "using namespace {};\nif (halted != nullptr && *halted != 0) return;\n{}\n}}\n",
        kernel_name(index++), params, namespace_of(file), body);
  }
  return text;
}

// NVRTC does not tell its patch release, but two of those differ in size.
std::string compiler_setup(int architecture) {
  std::error_code ignored;
  std::string setup = fmt::format("NVRTC {} of {} bytes, for sm_{}:", nvrtc_version(),
                                  std::filesystem::file_size(nvrtc_path(), ignored), architecture);
  for (const std::string& option : options_for(architecture)) setup += " " + option;
  return setup;
}

std::string compile(const std::string& source, int architecture) {
  [[maybe_unused]] static const bool has_builtins = preload_builtins();
  nvrtcProgram program = nullptr;
  check(nvrtcCreateProgram(&program, source.c_str(), "tandem.cu", 0, nullptr, nullptr),
        "nvrtcCreateProgram");
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> cleanup(&program,
                                                                              nvrtcDestroyProgram);

  const bool is_ptx = known_architecture(architecture) != architecture;
  const std::array texts = options_for(architecture);
  std::array<const char*, texts.size()> options{};
  std::ranges::transform(texts, options.begin(), &std::string::c_str);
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
