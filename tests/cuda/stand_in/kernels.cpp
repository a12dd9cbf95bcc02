// NVRTC and launches. A kernel's source is compiled for the host, and its "cubin" is the path of
// that library. A block's threads run one after another, last first, and take turns at each
// barrier.
#include <dlfcn.h>
#include <fmt/format.h>
#include <nvrtc.h>
#include <ucontext.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <utility>

#include "tandem/tests/cuda/stand_in/machine.h"

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name,bugprone-reserved-identifier):
// NVIDIA's names
struct _nvrtcProgram {
  std::string source, library = {}, log = {};
};

struct CUkern_st {
  void (*enter)(const void* params, const void* halted);
  size_t params_bytes;
  uint3 *thread, *block, *block_size, *grid_size;
};

namespace stand_in {
namespace {

// Unless a test names a folder, these "cubins" stay out of the cache on disk.
[[maybe_unused]] const int has_no_cache = setenv("TANDEM_CUDA_CACHE", "0", 0);

// A kernel cannot throw, so its launch does afterwards.
const char* fault = nullptr;

void note_wide_access(const void* address, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes != 0) fault = "misaligned address";
  if (bytes == 16) ++counts().wide_accesses;
}

std::string text_of(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

// Compiled kernels stay in the build folder, for the next test program.
bool compile(_nvrtcProgram& program) {
  std::string source = text_of(STAND_IN_BUILTINS) + program.source;
  const std::string_view before_name = "__launch_bounds__(block_threads)\n";
  for (size_t at = 0; (at = program.source.find(before_name, at)) != std::string::npos;) {
    at += before_name.size();
    source += fmt::format(
        "extern \"C\" {{ void enter_{0}(const decltype(params_of({0}))* p, const long long* h) {{\n"
        "{0}(*p, h); }} unsigned long bytes_{0} = sizeof(params_of({0})); }}\n",
        program.source.substr(at, program.source.find('(', at) - at));
  }
  const std::string name = std::to_string(std::hash<std::string>()(source));
  if (const char* folder = std::getenv("STAND_IN_KEEP_SOURCES"))
    std::ofstream(std::filesystem::path(folder) / (name + ".cu")) << program.source;
  program.library = STAND_IN_CACHE "/" + name + ".so";
  if (std::filesystem::exists(program.library)) return true;

  std::filesystem::create_directories(STAND_IN_CACHE);
  const std::string own = program.library + std::to_string(getpid());
  std::ofstream(own + ".cpp") << source;
  const std::string command =
      "'" STAND_IN_COMPILER
      "' -std=c++17 -O1 -pipe -w -fwrapv -ffp-contract=off -fno-strict-aliasing "
      "-fno-exceptions -shared -fPIC -nostdlib -Wl,-Bsymbolic '" +
      own + ".cpp' -o '" + own + "' -lgcc 2>'" + own + ".log'";
  const bool succeeded = std::system(command.c_str()) == 0;
  program.log = text_of(own + ".log");
  if (succeeded) std::filesystem::rename(own, program.library);
  for (const char* extension : {".cpp", ".log"}) std::filesystem::remove(own + extension);
  return succeeded;
}

class Block {
 public:
  static void barrier() {
    if (running != nullptr) {
      swapcontext(&running->threads_[running->kernel_->thread->x].context, &running->scheduler_);
    } else {
      fault = only_some;
    }
  }

  void run(const CUkern_st& kernel, const void* params, const void* halted) {
    const unsigned count = kernel.block_size->x;
    running = this;
    kernel_ = &kernel;
    params_ = params;
    halted_ = halted;
    ended_ = 0;
    take_turn(count - 1, true);
    if (ended_ != 0) running = nullptr;  // There is no barrier, so the others need no contexts.
    for (unsigned i = count - 1; i-- > 0;) take_turn(i, true);
    while (ended_ == 0) {
      for (unsigned i = count; i-- > 0;) take_turn(i, false);
    }
    require(running == nullptr || ended_ == count, only_some);
  }

 private:
  struct Thread {
    ucontext_t context;
    std::array<char, 32768> stack;
  };

  void take_turn(unsigned index, bool is_first) {
    kernel_->thread->x = index;
    if (running == nullptr) {
      kernel_->enter(params_, halted_);
      return;
    }
    if (is_first) start(threads_[index]);
    swapcontext(&scheduler_, &threads_[index].context);
  }

  void start(Thread& thread) {
    if (thread.context.uc_link == nullptr) getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
    thread.context.uc_link = &scheduler_;
    makecontext(
        &thread.context,
        [] {
          running->kernel_->enter(running->params_, running->halted_);
          ++running->ended_;
        },
        0);
  }

  static constexpr const char* only_some = "only some of a block's threads reach a barrier";
  static inline Block* running = nullptr;
  std::array<Thread, 1024> threads_;
  ucontext_t scheduler_;
  const CUkern_st* kernel_;
  const void *params_, *halted_;
  unsigned ended_;
};

}  // namespace

std::function<void()> launch_of(const cudaKernelNodeParams& launch) {
  const auto* kernel = static_cast<const CUkern_st*>(launch.func);
  const dim3 grid = launch.gridDim;
  const dim3 block = launch.blockDim;
  require(grid.x >= 1 && grid.x <= INT32_MAX && grid.y >= 1 && grid.y <= 65535 && grid.z == 1,
          "the grid's size is out of range");
  require(block.x >= 1 && block.x <= 256 && block.y == 1 && block.z == 1,
          "the block is empty, or beyond the kernel's bounds");
  require(kernel->params_bytes + sizeof(void*) <= 4096, "the parameters are too large");
  require(launch.extra == nullptr, "the parameters are given in two ways");
  // Every field is a word, and only an address is of this size. A double's bits are larger.
  std::vector<void*> params(kernel->params_bytes / sizeof(void*));
  std::memcpy(static_cast<void*>(params.data()), launch.kernelParams[0], kernel->params_bytes);
  params.push_back(*static_cast<void**>(launch.kernelParams[1]));
  for (void*& word : params) {
    const auto bits = reinterpret_cast<intptr_t>(word);
    if (bits >= intptr_t{1} << 40 && bits < intptr_t{1} << 57) word = reachable(word);
  }
  return [=] {
    static Block threads;
    *kernel->grid_size = grid;
    *kernel->block_size = block;
    for (unsigned i = grid.x * grid.y; i-- > 0;) {
      *kernel->block = {i % grid.x, i / grid.x, 0};
      threads.run(*kernel, static_cast<const void*>(params.data()), params.back());
    }
    if (const char* rule = std::exchange(fault, nullptr)) require(false, rule);
  };
}

}  // namespace stand_in

using namespace stand_in;

const char* nvrtcGetErrorString(nvrtcResult /*result*/) { return last_refusal().c_str(); }

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = *minor = 0;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  *count = 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* architectures) {
  *architectures = 90;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* /*name*/,
                               int /*headers*/, const char* const* /*texts*/,
                               const char* const* /*names*/) {
  *program = new _nvrtcProgram{source};
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete *program;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  return answer(NVRTC_ERROR_COMPILATION, [&] {
    require(count > 0 && options[0] == std::string_view("--gpu-architecture=sm_90"),
            "the target is not the GPU's");
    require(program->source.find("#include") == std::string::npos, "NVRTC has no headers");
    ++counts().compilations;
    require(compile(*program), "the host's compiler refused it");
  });
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) {
  *size = program->log.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
  std::memcpy(log, program->log.c_str(), program->log.size() + 1);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  *size = program->library.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) {
  std::memcpy(cubin, program->library.c_str(), program->library.size() + 1);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t* size) {
  return nvrtcGetCUBINSize(program, size);
}

nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* ptx) { return nvrtcGetCUBIN(program, ptx); }

cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* code,
                                cudaJitOption* /*options*/, void** /*values*/, unsigned /*count*/,
                                cudaLibraryOption* /*library_options*/, void** /*library_values*/,
                                unsigned /*library_count*/) {
  return answer(cudaErrorInvalidKernelImage, [&] {
    forbid_in_capture();
    ++counts().loads;
    *library = static_cast<cudaLibrary_t>(dlopen(static_cast<const char*>(code), RTLD_NOW));
    require(*library != nullptr, dlerror());
  });
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name) {
  return answer(cudaErrorSymbolNotFound, [&] {
    require(dlsym(library, name) != nullptr, "there is no such kernel");
    const auto index = [&](const char* symbol) {
      return static_cast<uint3*>(dlsym(library, symbol));
    };
    *static_cast<void (**)()>(dlsym(library, "__syncthreads")) = Block::barrier;
    *static_cast<decltype(&note_wide_access)*>(dlsym(library, "note_wide_access")) =
        note_wide_access;
    const auto own = [&](const std::string& part) { return dlsym(library, (part + name).c_str()); };
    *kernel = new CUkern_st{reinterpret_cast<decltype(CUkern_st::enter)>(own("enter_")),
                            *static_cast<size_t*>(own("bytes_")),
                            index("threadIdx"),
                            index("blockIdx"),
                            index("blockDim"),
                            index("gridDim")};
  });
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t /*shared*/, cudaStream_t stream) {
  return answer(cudaErrorInvalidConfiguration, [&] {
    enqueue(stream, launch_of({const_cast<void*>(function), grid, block, 0, arguments, nullptr}),
            true);
    ++counts().launches;
  });
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name,bugprone-reserved-identifier)
