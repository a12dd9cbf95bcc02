#include "tandem/models/data/internal/folders.h"

#include <algorithm>

#include "tandem/runtime/internal/format.h"

namespace tandem::detail {

std::vector<std::filesystem::path> visible_entries(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> paths;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (!name.starts_with('.') && name != "__MACOSX" && name != "@eaDir") paths.push_back(*entry);
  }
  if (error)
    fail("{}: cannot be listed ({}); give the path of a folder", folder.string(), error.message());
  std::ranges::sort(paths);
  return paths;
}

std::string lower_case(std::string text) {
  for (char& letter : text)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

bool is_folder(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

}  // namespace tandem::detail
