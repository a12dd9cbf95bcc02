#include "tandem/runtime/settings.h"

#include "tandem/runtime/internal/context.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/host.h"

namespace tandem {
namespace {

// A graph's kernels are prepared after the function has run, all under one set of settings.
void require_no_trace(const char* name) {
  if (detail::context.tracer != nullptr) {
    fail<detail::NeedsEager>("{}: a setting cannot change inside a trace; set it before the call",
                             name);
  }
}

}  // namespace

void set_num_threads(int threads) {
  require_no_trace("set_num_threads");
  if (threads < 0 || threads > max_threads) {
    fail("set_num_threads: got {}; use 1 to {}, or 0 for every core", threads, max_threads);
  }
  detail::context.settings.threads = threads;
}

int num_threads() {
  const int chosen = detail::context.settings.threads;
  return chosen == 0 ? detail::default_threads() : chosen;
}

void set_kernel_library(KernelLibrary library) {
  require_no_trace("set_kernel_library");
  if (library == KernelLibrary::onednn && !has_onednn()) {
    fail("set_kernel_library: this build has no oneDNN; configure with -DTANDEM_ONEDNN=ON");
  }
  detail::context.settings.library = library;
}

void set_winograd(bool allowed) {
  require_no_trace("set_winograd");
  detail::context.settings.winograd = allowed;
}

void set_tf32(bool allowed) {
  require_no_trace("set_tf32");
  detail::context.settings.tf32 = allowed;
}

void set_deterministic(bool required) {
  require_no_trace("set_deterministic");
  detail::context.settings.deterministic = required;
}

Settings settings() { return detail::context.settings; }

KernelLibrary kernel_library() { return detail::context.settings.library; }

bool has_onednn() { return TANDEM_ONEDNN != 0; }

}  // namespace tandem
