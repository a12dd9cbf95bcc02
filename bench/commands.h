#pragma once

#include "tandem/bench/flags.h"

namespace tandem::bench {

void tour(const Flags& flags);
void list(const Flags& flags);
void run(const Flags& flags);
void classify(const Flags& flags);

}  // namespace tandem::bench
