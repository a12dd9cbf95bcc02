#include "tandem/runtime/autocast.h"

#include "tandem/runtime/internal/context.h"
#include "tandem/runtime/internal/format.h"

namespace tandem {

Autocast::Autocast(std::optional<DType> dtype) : before_(detail::context.autocast) {
  if (dtype && compute_dtype(*dtype) != f32) fail("Autocast: got {}; use f16, bf16 or f32", *dtype);
  detail::context.autocast = dtype;
}

Autocast::~Autocast() { detail::context.autocast = before_; }

std::optional<DType> autocast_dtype() { return detail::context.autocast; }

}  // namespace tandem
