#pragma once

#include <functional>
#include <stdexcept>
#include <string>

namespace tandem {

/// A user's mistake or a bad input. The message names the op or file, the values and the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The message gives the bytes asked for. The library stays usable, so a smaller batch may follow.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

using WarningHandler = std::function<void(const std::string&)>;

/// Sets the process-wide receiver of warnings and returns the one before. With none, warnings are
/// dropped: the library never prints unasked. The handler may be called from any thread.
WarningHandler set_warning_handler(WarningHandler handler);

void warn(const std::string& message);

}  // namespace tandem
