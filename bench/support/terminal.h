// Lines for whoever watches a run. Names in them may come from files, so all are escaped.
#pragma once

#include <fmt/format.h>

#include <string>

namespace tandem::bench {

/// Opens /dev/null in the place of each standard stream that is closed, so that no file or socket
/// gets its number. Writing results there still fails.
void reserve_standard_streams();

/// An error or a warning, in which only the breaks before indented lines stay. An option that the
/// library calls Recipe::name goes by its flag.
std::string printable_message(std::string_view original);

/// A model's text, to stdout and at once. Of the control characters, only line feeds and tabs stay.
void print_text(std::string_view text);

/// To stderr. A run does not fail for want of a reader.
void print_note(std::string_view message);

template <class... Args>
void note(fmt::format_string<const Args&...> format, const Args&... arguments) {
  print_note(fmt::format(format, arguments...));
}

}  // namespace tandem::bench
