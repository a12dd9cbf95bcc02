#include "tandem/models/language/internal/json_settings.h"

#include "tandem/models/io/internal/file.h"
#include "tandem/models/io/internal/json.h"

namespace tandem::detail {

Setting::Setting(const std::filesystem::path& path) : file_(path.string()) {
  constexpr uint64_t max_bytes = uint64_t{64} << 20U;
  InputFile file(path);
  if (file.remaining() > max_bytes)
    file.fail("has {} bytes; the limit is {}", file.remaining(), max_bytes);
  const std::string contents = file.read_bytes(file.remaining(), "the text");
  if (contents.starts_with("version "))
    file.fail("is a Git LFS pointer; run git lfs pull, or download the file itself");
  // The parser would take a NUL for the end.
  if (contents.find('\0') != std::string::npos)
    file.fail("has NUL bytes, as UTF-16 text does; save it as UTF-8");
  try {
    value_ = std::make_shared<const nlohmann::json>(parse_json(contents));
  } catch (const nlohmann::json::exception& error) {
    file.fail("is not valid JSON ({:.300}); download it again", as_utf8(error.what()));
  }
  if (!value_->is_object()) file.fail("is no JSON object; download it again");
}

Setting Setting::operator[](const std::string& key) const {
  static const nlohmann::json missing;
  if (!is_null() && !value_->is_object()) expect("an object");
  const auto found = value_->find(key);
  Setting inner = *this;
  inner.value_ = {value_, found != value_->end() ? &*found : &missing};
  inner.name_ += name_.empty() ? key : "." + key;
  return inner;
}

std::vector<Setting> Setting::items() const {
  constexpr size_t max_items = size_t{1} << 16U;
  if (!is_null() && !is_list()) expect("a list");
  if (value_->size() > max_items)
    fail(fmt::format("has {} items; the limit is {}", value_->size(), max_items));
  std::vector<Setting> items(value_->size(), *this);
  for (size_t i = 0; i < items.size(); ++i) {
    items[i].value_ = {value_, &(*value_)[i]};
    items[i].name_ += fmt::format("[{}]", i);
  }
  return items;
}

bool Setting::is_null() const { return value_->is_null(); }
bool Setting::is_empty() const { return value_->empty(); }
bool Setting::is_list() const { return value_->is_array(); }
bool Setting::is_text() const { return value_->is_string(); }

bool Setting::flag(std::optional<bool> usual) const {
  if (is_null() && usual) return *usual;
  if (!value_->is_boolean()) expect("true or false");
  return value_->get<bool>();
}

std::string Setting::text(const std::optional<std::string>& usual) const {
  if (is_null() && usual) return *usual;
  if (!is_text()) expect("a string");
  return value_->get<std::string>();
}

int64_t Setting::integer(int64_t least, int64_t most, std::optional<int64_t> usual) const {
  if (is_null() && usual) return *usual;
  if (!value_->is_number_integer() || value_->get<double>() < static_cast<double>(least) ||
      value_->get<double>() > static_cast<double>(most))
    expect(fmt::format("a whole number from {} to {}", least, most));
  return value_->get<int64_t>();
}

double Setting::positive(std::optional<double> usual) const {
  if (is_null() && usual) return *usual;
  if (!value_->is_number() || value_->get<double>() <= 0) expect("a number above 0");
  return value_->get<double>();
}

void Setting::allow_only(const char* accepted) const {
  if (!is_null() && *value_ != parse_json(accepted)) refuse(accepted);
}

void Setting::refuse(std::string_view supported) const {
  if (is_null()) expect(supported);
  fail(fmt::format("is {}, which is not supported; it may be {}", excerpt(*value_), supported));
}

void Setting::expect(std::string_view wanted) const {
  fail(fmt::format("is {}, but must be {}", is_null() ? "missing" : excerpt(*value_), wanted));
}

void Setting::fail(std::string_view problem) const {
  tandem::fail("{}: {} {}", file_, name_, problem);
}

std::string excerpt(const nlohmann::json& value) {
  constexpr size_t longest = 120;
  const std::string text = value.dump(-1, ' ', true);
  return text.size() <= longest ? text : text.substr(0, longest) + "...";
}

}  // namespace tandem::detail
