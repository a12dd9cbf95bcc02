// What the core and tandem::mpi know of each other.
#pragma once

#include "tandem/models/parallel/communicator.h"

namespace tandem::detail {

/// The processes that a launcher says it started, or 0 if there was none.
int launched_ranks();

}  // namespace tandem::detail

extern "C" const tandem::Communicator* tandem_open_mpi();
