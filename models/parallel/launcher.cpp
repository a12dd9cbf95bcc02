#include "tandem/models/parallel/internal/launcher.h"

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <optional>

#include "tandem/runtime/internal/plugin.h"

// Null unless the program has linked it.
#pragma weak tandem_open_mpi

namespace tandem {
namespace {

// The variables that it sets. One that says nothing of a launch by itself is left empty.
struct Launcher {
  const char* rank;
  const char* size;
};

// One that may run inside another comes first.
constexpr auto launchers = std::to_array<Launcher>({
    {"PMI_RANK", "PMI_SIZE"},                          // MPICH, Intel MPI, MVAPICH and Flux
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},  // Open MPI
    {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"},    // MVAPICH's mpirun_rsh
    {"PMI_ID", ""},                                    // MPICH with -pmi-port
    {"", "WORLD_SIZE"},                                // torchrun, which has no MPI to offer
    {"", "SLURM_STEP_NUM_TASKS"},                      // srun; a batch script is no step
    {"PMIX_RANK", ""},
    {"PALS_RANKID", ""},  // HPE Cray
    {"ALPS_APP_PE", ""},
});

std::optional<int> count_in(const char* variable) {
  const char* text = std::getenv(variable);
  if (text == nullptr || *text == 0) return std::nullopt;
  return static_cast<int>(std::clamp<long>(std::strtol(text, nullptr, 10), 0, INT_MAX - 1));
}

}  // namespace

detail::Launch detail::find_launch() {
  for (const auto& [rank_variable, size_variable] : launchers) {
    if (const std::optional<int> size = count_in(size_variable))
      return {*size, false, size_variable};
    if (const std::optional<int> rank = count_in(rank_variable))
      return {*rank + 1, true, rank_variable};
  }
  return {};
}

bool is_mpi_launched() {
  const detail::Launch launch = detail::find_launch();
  return launch.least_ranks > 1 || launch.may_have_more;
}

const Communicator& mpi_world() {
  static const Communicator* const world = detail::plugin_entry(
      &tandem_open_mpi, "mpi", "tandem_open_mpi",
      "build Tandem where MPI is installed, and put its library on LD_LIBRARY_PATH")();
  return *world;
}

}  // namespace tandem
