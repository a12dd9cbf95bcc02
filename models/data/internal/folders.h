#pragma once

#include <filesystem>
#include <vector>

namespace tandem::detail {

/// What `folder` holds, in name order, without what file managers and archivers leave behind.
std::vector<std::filesystem::path> visible_entries(const std::filesystem::path& folder);

std::string lower_case(std::string text);

/// False also where it cannot be told.
bool is_folder(const std::filesystem::path& path);

}  // namespace tandem::detail
