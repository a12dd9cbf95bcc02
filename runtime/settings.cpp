#include "tandem/runtime/settings.h"

#include "tandem/runtime/internal/context.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/host.h"

namespace tandem {
namespace {

// A graph's kernels are prepared after the function has run, all under one set of settings.
Settings& settings_to_change(const char* name) {
  if (detail::context.tracer != nullptr) {
    fail<detail::NeedsEager>("{}: a setting cannot change inside a trace; set it before the call",
                             name);
  }
  return detail::context.settings;
}

}  // namespace

void set_num_threads(int threads) {
  Settings& settings = settings_to_change("set_num_threads");
  if (threads < 0 || threads > max_threads) {
    fail("set_num_threads: got {}; use 1 to {}, or 0 for every core", threads, max_threads);
  }
  settings.threads = threads;
}

int num_threads() {
  const int chosen = detail::context.settings.threads;
  return chosen == 0 ? detail::default_threads() : chosen;
}

void set_kernel_library(KernelLibrary library) {
  Settings& settings = settings_to_change("set_kernel_library");
  if (library == KernelLibrary::onednn && !has_onednn()) {
    fail("set_kernel_library: this build has no oneDNN; configure with -DTANDEM_ONEDNN=ON");
  }
  settings.library = library;
}

void set_winograd(bool allowed) { settings_to_change("set_winograd").winograd = allowed; }

void set_tf32(bool allowed) { settings_to_change("set_tf32").tf32 = allowed; }

void set_deterministic(bool required) {
  settings_to_change("set_deterministic").deterministic = required;
}

Settings settings() { return detail::context.settings; }

bool has_onednn() { return TANDEM_ONEDNN != 0; }

}  // namespace tandem
