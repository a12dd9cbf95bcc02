// Handing over to another program. None of these returns.
#pragma once

#include <string>
#include <vector>

namespace tandem::bench {

/// Runs peers/compare.py, by default with the Python that `./run peers` installed.
[[noreturn]] void start_comparison(const std::string& python,
                                   const std::vector<std::string>& arguments);

/// Runs this program again, as several ranks.
[[noreturn]] void start_ranks(int ranks, const std::vector<std::string>& arguments);

}  // namespace tandem::bench
