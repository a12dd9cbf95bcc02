// Runs a procedure with no generated code. The tile interpreter computes the values that a nest
// stores, which are then put in place, or reduced in the order that the nest states.
#pragma once

#include "tandem/ops/cpu/elementwise/interpreter.h"
#include "tandem/ops/nests/nest.h"

namespace tandem::cpu_backend {

class NestInterpreter {
 public:
  explicit NestInterpreter(nests::Procedure procedure);
  ~NestInterpreter();

  int64_t workspace_bytes() const { return values_ + value_bytes_; }

  /// Its ranges take the indices from `begin` to `end`.
  void run(const Buffers& buffers, int64_t begin, int64_t end) const;

 private:
  class Prepared;
  struct Place;

  void run(const nests::Statements& statements, Place& place, int depth, size_t first) const;

  nests::Procedure procedure_;
  std::vector<Prepared> prepared_;  // By statement, in the order that they are written.
  int64_t values_;                  // Where the workspace has those of the present nest.
  int64_t value_bytes_ = 0;
};

}  // namespace tandem::cpu_backend
