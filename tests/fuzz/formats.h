// Every kind of file that we parse, for the fuzzer and for the tests of damaged files.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

struct Format {
  std::string_view name;
  std::string_view file;  ///< Within a folder of its own.
  /// Gives valid files' bytes, and leaves beside `file` what else reading it needs.
  std::vector<std::string> (*samples)(const std::filesystem::path& file);
  void (*read)(const std::filesystem::path& file);
};

std::span<const Format> formats();

/// False if `bytes` are refused as they should be, by a td::Error that names a file in `folder`.
/// Anything else that is thrown goes on.
bool accepts(const Format& format, const std::filesystem::path& folder, std::string_view bytes);
