#pragma once

#include <string>

namespace tandem {

/// For debugging. While it lives, the first op of this thread to give a NaN throws an Error that
/// names it and its module. Traced functions run op by op, and every result is read, so it is slow.
class NanCheck {
 public:
  NanCheck();
  ~NanCheck();
  NanCheck(const NanCheck&) = delete;
  NanCheck& operator=(const NanCheck&) = delete;

 private:
  bool before_;
  std::string scope_;
  std::string* scope_before_;
};

}  // namespace tandem
