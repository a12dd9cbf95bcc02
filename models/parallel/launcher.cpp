#include "tandem/models/parallel/internal/launcher.h"

#include <cstdlib>

#include "tandem/runtime/internal/plugin.h"

// Null unless the program has linked it.
#pragma weak tandem_open_mpi

namespace tandem {

int detail::launched_ranks() {
  // MPICH's and Intel's launchers, Open MPI's, and Slurm's with PMIx.
  const char* slurm = std::getenv("PMIX_RANK") != nullptr ? "SLURM_STEP_NUM_TASKS" : "";
  for (const char* name : {"PMI_SIZE", "OMPI_COMM_WORLD_SIZE", slurm}) {
    if (const char* value = std::getenv(name))
      return static_cast<int>(std::strtol(value, nullptr, 10));
  }
  return 0;
}

bool is_mpi_launched() { return detail::launched_ranks() > 1; }

const Communicator& mpi_world() {
  static const Communicator* const world = detail::plugin_entry(
      &tandem_open_mpi, "mpi", "tandem_open_mpi",
      "build Tandem where MPI is installed, and put its library on LD_LIBRARY_PATH")();
  return *world;
}

}  // namespace tandem
