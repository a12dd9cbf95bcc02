#include "tandem/runtime/parallel.h"

#include "tandem/runtime/settings.h"

namespace tandem::detail {

// The team keeps one size, because OpenMP ends and restarts threads when it changes. Parts are a
// loop, not thread numbers, so all of them run even where OpenMP grants fewer threads.
void run_parts(int parts, void (*call)(const void* body, int part), const void* body) {
#pragma omp parallel for num_threads(num_threads()) schedule(static, 1)
  for (int part = 0; part < parts; ++part) call(body, part);
}

}  // namespace tandem::detail
