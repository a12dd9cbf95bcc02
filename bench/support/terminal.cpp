#include "tandem/bench/support/terminal.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <map>

#include "tandem/runtime/internal/text.h"

namespace tandem::bench {
namespace {

std::string flag_of(std::string option) {
  const std::map<std::string, std::string> renamed{{"learning_rate", "lr"},
                                                   {"head_learning_rate", "head-lr"},
                                                   {"dims", "dim"},
                                                   {"channels_last", "data-format"}};
  if (renamed.contains(option)) option = renamed.at(option);
  std::ranges::replace(option, '_', '-');
  return "--" + option;
}

std::string with_flags(std::string message) {
  constexpr std::string_view prefix = "Recipe::";
  for (size_t at = message.find(prefix); at != std::string::npos; at = message.find(prefix, at)) {
    const size_t start = at + prefix.size();
    const size_t end =
        std::min(message.find_first_not_of("abcdefghijklmnopqrstuvwxyz_", start), message.size());
    message.replace(at, end - at, flag_of(message.substr(start, end - start)));
  }
  return message;
}

}  // namespace

void reserve_standard_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    // `open` takes the lowest number that is free.
    if (fcntl(stream, F_GETFD) < 0)
      open("/dev/null", stream == STDERR_FILENO ? O_WRONLY : O_RDONLY);
  }
}

std::string printable_message(std::string_view original) {
  const std::string whole = with_flags(std::string(original));
  std::string_view message = whole;
  std::string text;
  for (size_t end = message.find("\n  "); end != std::string_view::npos;
       end = message.find("\n  ")) {
    text += detail::printable(message.substr(0, end)) + "\n";
    message.remove_prefix(end + 1);
  }
  return text + detail::printable(message);
}

void print_text(std::string_view text) {
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of("\n\t"), text.size());
    fmt::print("{}{}", detail::printable(text.substr(0, end)), text.substr(end, 1));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  std::fflush(stdout);
}

void print_note(std::string_view message) {
  std::fputs((detail::printable(message) + "\n").c_str(), stderr);
}

}  // namespace tandem::bench
