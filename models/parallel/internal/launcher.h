// What the core and tandem::mpi know of each other.
#pragma once

#include "tandem/models/parallel/communicator.h"

namespace tandem::detail {

/// What a launcher has put into the environment.
struct Launch {
  int least_ranks = 1;
  bool may_have_more = false;  ///< Some launchers tell the count only to MPI.
  const char* variable = "";   ///< That says so.
};
Launch find_launch();

}  // namespace tandem::detail

extern "C" const tandem::Communicator* tandem_open_mpi();
