// The optional libraries take up to a second to load, so they wait until they are asked for.
#pragma once

namespace tandem::detail {

/// `symbol` of tandem::`library`, which lies beside this one. Throws with `remedy` if it does not.
void* load_plugin_entry(const char* library, const char* symbol, const char* remedy);

/// `linked` is a weak reference to `symbol`, and so null unless the program has linked it.
template <class Function>
Function* plugin_entry(Function* linked, const char* library, const char* symbol,
                       const char* remedy) {
  return linked != nullptr
             ? linked
             : reinterpret_cast<Function*>(load_plugin_entry(library, symbol, remedy));
}

}  // namespace tandem::detail
