#include <regex>

#include "tandem/tests/support/checks.h"

TEST_CASE("a layer includes only layers below it, and a public header only public ones") {
  const std::vector<std::string> layers{"runtime", "ops", "autodiff", "graph", "models", "bench"};
  const std::regex include(R"(#include ["<]([^">]+))");
  const std::regex private_folder("/(internal|cpu|cuda|nests|passes)/");
  int includes = 0;
  for (auto layer = layers.begin(); layer != layers.end(); ++layer) {
    const std::filesystem::path root = TANDEM_SOURCE_DIR;
    for (const auto& file : std::filesystem::recursive_directory_iterator(root / *layer)) {
      const std::string name = file.path().lexically_relative(root);
      // Of bench/, tandem.h includes this one header.
      if (!file.is_regular_file() || (*layer == "bench" && name != "bench/study/study.h")) continue;
      const bool is_public = name.ends_with(".h") && !std::regex_search(name, private_folder);
      const std::string text = read_file(file);
      for (std::sregex_iterator match(text.begin(), text.end(), include), end; match != end;
           ++match, ++includes) {
        const std::string included = (*match)[1];
        INFO(name, " includes ", included);
        if (included.starts_with("tandem/")) {
          CHECK(std::any_of(layers.begin(), layer + 1, [&](const std::string& lower) {
            return included.starts_with("tandem/" + lower + "/");
          }));
          CHECK_FALSE((is_public && std::regex_search(included, private_folder)));
        } else if (is_public) {
          CHECK(included.find_first_of("./") == std::string::npos);  // The standard library's.
        }
      }
    }
  }
  CHECK(includes > 100);
}
