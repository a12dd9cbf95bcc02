// Reads a JSON file of settings, so that every error names the file and the setting.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tandem::detail {

/// One value of such a file. A missing one is null.
class Setting {
 public:
  /// The whole file, which must be an object.
  explicit Setting(const std::filesystem::path& path);

  Setting operator[](const std::string& key) const;
  /// Of a list. Null has none.
  std::vector<Setting> items() const;
  const nlohmann::json& json() const { return *value_; }

  bool is_null() const;
  /// Null, or a list or an object with nothing in it.
  bool is_empty() const;
  bool is_list() const;
  bool is_text() const;

  // Each throws for a value of another type, or for null if it has no default.
  bool flag(std::optional<bool> usual = {}) const;
  std::string text(const std::optional<std::string>& usual = {}) const;
  int64_t integer(int64_t least, int64_t most, std::optional<int64_t> usual = {}) const;
  double positive(std::optional<double> usual = {}) const;

  /// Refuses anything but null, and the value that `accepted` spells in JSON.
  void allow_only(const char* accepted = "null") const;
  [[noreturn]] void refuse(std::string_view supported) const;
  [[noreturn]] void expect(std::string_view wanted) const;
  /// `problem` continues a sentence that starts with the setting's name.
  [[noreturn]] void fail(std::string_view problem) const;

 private:
  std::shared_ptr<const nlohmann::json> value_;
  std::string file_, name_;
};

/// As JSON, cut short for a message.
std::string excerpt(const nlohmann::json& value);

}  // namespace tandem::detail
