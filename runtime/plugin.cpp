#include "tandem/runtime/internal/plugin.h"

#include <dlfcn.h>

#include "tandem/runtime/internal/format.h"

namespace tandem::detail {

void* load_plugin_entry(const char* library, const char* symbol, const char* remedy) {
  void* loaded =
      dlopen(fmt::format("libtandem_{}.so." TANDEM_SOVERSION, library).c_str(), RTLD_NOW);
  void* entry = loaded != nullptr ? dlsym(loaded, symbol) : nullptr;
  if (entry == nullptr)
    fail("{0}: tandem::{0} cannot be loaded ({1}); {2}", library, std::string_view(dlerror()),
         remedy);
  return entry;
}

}  // namespace tandem::detail
