#pragma once

#include <string>

namespace tandem::detail {

/// The value on the first `key: value` line of a file such as /proc/meminfo, or "".
std::string system_fact(const char* file, std::string_view key);

std::string cpu_name();

}  // namespace tandem::detail
