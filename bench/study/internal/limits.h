// What this CPU can do at best, measured on the calling thread's number of threads. Each call takes
// some tens of milliseconds, and gives the best of several tries.
#pragma once

#include <cstdint>

namespace tandem::bench {

/// f32 operations a second, in multiply-adds that touch no memory.
double measure_peak_flops();

/// Bytes a second, in reading a block of this size again and again.
double measure_bandwidth(int64_t bytes);

}  // namespace tandem::bench
