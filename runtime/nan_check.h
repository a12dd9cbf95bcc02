#pragma once

#include <string>

#include "tandem/runtime/scoped.h"

namespace tandem {

/// For debugging. While it lives, the first op of this thread to give a NaN throws an Error that
/// names it and its module. Traced functions run op by op, and every result is read, so it is slow.
class NanCheck {
 public:
  NanCheck();

 private:
  std::string own_path_;
  detail::Override<std::string*> path_;
  detail::Override<bool> checks_nans_;
};

}  // namespace tandem
