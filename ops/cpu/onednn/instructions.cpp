#include "tandem/ops/cpu/onednn/instructions.h"

#include <dnnl.h>

#include "tandem/ops/internal/routines.h"

namespace tandem::cpu_backend {
namespace {

// An instruction set's bits include those of each one that it extends.
bool has(dnnl_cpu_isa_t set) { return (dnnl_get_effective_cpu_isa() & set) == set; }

// AMD's `vdpbf16ps` has twice the rate of its FMA. Intel's has at most the same.
bool has_quick_dot_products() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") != 0;
#else
  return false;
#endif
}

}  // namespace

// AVX512-FP16 does not count, as oneDNN widens those products itself.
bool multiplies_natively(DType dtype, KernelLibrary library) {
  if (compute_dtype(dtype) == dtype || library == KernelLibrary::builtin ||
      formulas::widest_vectors() != formulas::Vectors::avx512)
    return false;
  if (dtype == f16) return has(dnnl_cpu_isa_avx512_core_amx_fp16);
  return has(dnnl_cpu_isa_avx512_core_amx) ||
         (has(dnnl_cpu_isa_avx512_core_bf16) &&
          (has_quick_dot_products() || library == KernelLibrary::onednn));
}

// A grouped convolution waits for memory, so it gains from the bytes alone.
bool beats_widening(std::string_view implementation, bool is_grouped) {
  const auto names = [&](const char* part) {
    return implementation.find(part) != std::string_view::npos;
  };
  return names("amx") || (names(":avx") && (is_grouped || has_quick_dot_products()));
}

}  // namespace tandem::cpu_backend
