// Whether oneDNN can multiply 16-bit floats on this CPU's own instructions, and gains by it.
#pragma once

#include <string_view>

#include "tandem/runtime/settings.h"

namespace tandem::cpu_backend {

/// Whether products of this dtype go to oneDNN as they are. Never so for a dtype that is not 16
/// bits. Where the CPU has AMX, the first call for one that is asks Linux for the tiles.
bool multiplies_natively(DType dtype, KernelLibrary library);

/// Whether the oneDNN implementation of this name is quicker for 16 bits than widening is.
bool beats_widening(std::string_view implementation, bool is_grouped);

}  // namespace tandem::cpu_backend
