#include "tandem/bench/terminal.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>

#include "tandem/runtime/internal/text.h"

namespace tandem::bench {

void reserve_standard_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    // `open` takes the lowest number that is free.
    if (fcntl(stream, F_GETFD) < 0)
      open("/dev/null", stream == STDERR_FILENO ? O_WRONLY : O_RDONLY);
  }
}

std::string printable_message(std::string_view message) {
  std::string text;
  for (size_t end = message.find("\n  "); end != std::string_view::npos;
       end = message.find("\n  ")) {
    text += detail::printable(message.substr(0, end)) + "\n";
    message.remove_prefix(end + 1);
  }
  return text + detail::printable(message);
}

void print_note(std::string_view message) {
  std::fputs((detail::printable(message) + "\n").c_str(), stderr);
}

}  // namespace tandem::bench
