#include <hwy/targets.h>
#include <strings.h>

#include "tandem/ops/cpu/gemm/gemm.h"
#include "tandem/ops/internal/routines.h"
#include "tandem/ops/nests/nest.h"
#include "tandem/runtime/internal/host.h"

namespace tandem {

using namespace cpu_backend;

// The first call holds Highway to what the environment allows, so it precedes every kernel.
const char* vector_instructions() {
  static const char* const name = [] {
    const char* given = std::getenv("TANDEM_MAX_VECTORS");
    if (given == nullptr || *given == '\0') return instruction_set();
    const bool is_baseline = strcasecmp(given, "baseline") == 0;
    if (!is_baseline && strcasecmp(given, "avx2") != 0)
      fail("TANDEM_MAX_VECTORS is '{}'; set it to avx2 or baseline, or unset it", given);
    // A lower bit is a wider set.
    hwy::DisableTargets(
        (is_baseline ? HWY_STATIC_TARGET : std::min<int64_t>(HWY_AVX2, HWY_STATIC_TARGET)) - 1);
    return instruction_set();
  }();
  return name;
}

formulas::Vectors formulas::widest_vectors() {
  static const Vectors widest = [] {
    const std::string_view name = vector_instructions();
    return name == "AVX3" ? Vectors::avx512 : name == "AVX2" ? Vectors::avx2 : Vectors::baseline;
  }();
  return widest;
}

std::string Cpu::name() const { return detail::cpu_name(); }

PrepareKernel Cpu::kernel_for(const Op& op) const {
  vector_instructions();
  static const KernelTable& table = table_of(
      {add_contractions, add_copies, add_draws, add_norms, add_pools, add_quantized, add_reductions,
       add_rows, add_ranking, add_decompositions, add_fourier, add_suppressions, add_attention});
  if (const auto found = table.find(&op); found != table.end()) return found->second;
  if (op.routine == nullptr && &op != &ops::fused && &op != &ops::cast) return nullptr;
  return [](const KernelRequest& request) {
    if (const auto* procedure = request.attrs.find<nests::Procedure>())
      return prepare_procedure(*procedure, request.threads);
    return prepare_program(detail::Program::of(request), request.inputs, request.threads);
  };
}

}  // namespace tandem
