// What a calling thread may choose about how its kernels run. Each setting is part of every
// kernel's and every trace's key.
#pragma once

#include <cstdint>

#include "tandem/runtime/dtype.h"

namespace tandem {

/// Which code computes matmuls and convolutions on the CPU.
enum class KernelLibrary : uint8_t {
  automatic,  ///< Chosen from the shapes; see docs/architecture.md.
  builtin,    ///< Tandem's GEMM core, which never calls malloc.
  onednn,
};

struct Settings {
  int threads = 0;  ///< 0 stands for every allowed core.
  KernelLibrary library = KernelLibrary::automatic;
  bool winograd = true;
  bool tf32 = false;
  bool deterministic = true;

  friend bool operator==(Settings, Settings) = default;
};

/// This thread's.
Settings settings();

inline constexpr int max_threads = 1024;

/// Sets how many threads this thread's kernels use. 1 starts none; 0 restores the default, which
/// is OMP_NUM_THREADS, or else every core that the process's affinity and its container allow.
void set_num_threads(int threads);
int num_threads();

/// Applies to this thread. Asking for oneDNN in a build without it throws.
void set_kernel_library(KernelLibrary library);
bool has_onednn();

/// Applies to this thread, and starts on. Winograd's method makes many 3x3 and 5x5 convolutions
/// about twice as quick. It rounds more. Where values of very different sizes meet, it takes the
/// plain sum.
void set_winograd(bool allowed);

/// Applies to this thread, and starts off. It lets a GPU's f32 matmuls and convolutions round their
/// operands to 11 bits, and run on tensor cores.
void set_tf32(bool allowed);

/// Applies to this thread, and starts on. Off, a GPU's convolutions may sum in any order, which can
/// be quicker, and gives other bits on each run.
void set_deterministic(bool required);

/// Whether the default device gets this dtype's results by computing in a wider one, and rounding.
bool is_emulated(DType dtype);

/// The instruction set that the CPU kernels use here, such as "AVX2". It is the widest that the CPU
/// has, unless the environment has TANDEM_MAX_VECTORS=avx2 or =baseline.
const char* vector_instructions();

}  // namespace tandem
