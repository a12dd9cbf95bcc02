// From one loop nest to instructions.
#pragma once

#include "tandem/ops/cpu/codegen/steps.h"

namespace tandem::codegen {

/// What the nests of a procedure share.
struct Scope {
  const std::vector<nests::Buffer>& buffers;
  int vector_bytes;
  Builder builder = {};
  Steps steps = {};
  std::vector<Id> variables = std::vector(buffers.size(), none);  ///< Their present values.
  std::vector<const nests::Statement*> loops = {};                ///< Those that are open.
  int edition = 0;                                                ///< Each nest has another.
};

/// How many vectors to work on at once, if the registers allow, so that none waits for a result.
int64_t vectors_in_flight(const nests::Nest& nest);

void add_nest(Scope& scope, const nests::Nest& nest);

}  // namespace tandem::codegen
