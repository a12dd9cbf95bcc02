#include "tandem/models/onnx/internal/torch_notes.h"

namespace tandem::onnx_format {
namespace {

// Takes the text before the first of `ends` from `text`, and drops that end too.
std::string_view take_until(std::string_view& text, std::string_view ends) {
  const std::string_view taken = text.substr(0, text.find_first_of(ends));
  text.remove_prefix(std::min(taken.size() + 1, text.size()));
  return taken;
}

// A call's result is named after its op, as view_2, and a value inside a call is named like val_7.
bool names_rearrangement(std::string_view name) {
  constexpr auto ops = std::to_array<std::string_view>(
      {"t", "numpy_t", "m_t", "transpose", "permute", "view", "view_as", "_unsafe_view", "reshape",
       "flatten", "unflatten", "squeeze", "unsqueeze", "clone", "contiguous", "alias", "to",
       "_to_copy", "type_as"});
  return name.starts_with("val_") ||
         std::ranges::count(ops, name.substr(0, name.find_last_not_of("_0123456789") + 1)) != 0;
}

}  // namespace

// The signature has lines such as: p_fc_weight: PARAMETER target='fc.weight'
TorchNotes::TorchNotes(const Document& document) : document_(document) {
  for (std::string_view rest = document.torch_signature; !rest.empty();) {
    std::string_view line = take_until(rest, "\n");
    const std::string_view placeholder = take_until(line, ":");
    const std::string_view kind = take_until(line, "'");
    const std::string name(take_until(line, "'"));
    const bool is_parameter = kind == " PARAMETER target=";
    if (!is_parameter && kind != " BUFFER target=" && kind != " CONSTANT_TENSOR target=") continue;
    by_placeholder_.emplace(placeholder,
                            &by_name_.emplace(name, Member{name, is_parameter}).first->second);
  }
  if (by_name_.empty()) return;
  std::set<const Member*> shown;
  for (const auto& [name, tensor] : document.initializers) shown.insert(member(name));
  for (const auto& [name, list] : document.folded_from)
    std::ranges::copy(sources_of(name), std::inserter(shown, shown.end()));
  std::set<std::string_view> calls;
  std::set<const Member*> called;
  size_t reuses = 0;
  for (const Node& node : document.nodes) {
    if (!calls.insert(node.torch_call).second) continue;
    for (const Member* argument : arguments_of(node.torch_call))
      reuses += argument->is_parameter && !called.insert(argument).second ? 1 : 0;
  }
  shown.insert(called.begin(), called.end());
  for (const auto& [name, own] : by_name_) {
    if (own.is_parameter && !shown.contains(&own)) dropped_.push_back(name);
  }
  // A tied parameter is listed under each of its names, but used under one.
  if (dropped_.size() <= reuses) dropped_.clear();
}

const TorchNotes::Member* TorchNotes::member(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found != by_name_.end() ? &found->second : nullptr;
}

// A call ends like: aten.linear.default](args = (%x, %p_fc_weight), kwargs = {})
std::vector<const TorchNotes::Member*> TorchNotes::arguments_of(std::string_view call) const {
  std::vector<const Member*> members;
  for (take_until(call, "%"); !call.empty(); take_until(call, "%")) {
    const auto found = by_placeholder_.find(take_until(call, " ,)]}"));
    if (found != by_placeholder_.end()) members.push_back(found->second);
  }
  return members;
}

// The note is such as: ['fc.weight', 'val_3']
std::vector<std::string_view> TorchNotes::history_of(const std::string& initializer) const {
  const auto found = document_.folded_from.find(initializer);
  if (found == document_.folded_from.end()) return {};
  std::string_view list = found->second;
  std::vector<std::string_view> names;
  for (take_until(list, "'"); !list.empty(); take_until(list, "'"))
    names.push_back(take_until(list, "'"));
  return names;
}

std::vector<const TorchNotes::Member*> TorchNotes::sources_of(
    const std::string& initializer) const {
  std::vector<const Member*> members;
  for (const std::string_view name : history_of(initializer)) {
    if (const Member* source = member(name)) members.push_back(source);
  }
  return members;
}

bool TorchNotes::is_rearranged(const std::string& initializer) const {
  return sources_of(initializer).size() == 1 &&
         (initializer.starts_with("expand") || names_rearrangement(initializer)) &&
         std::ranges::all_of(history_of(initializer), [&](std::string_view name) {
           return member(name) != nullptr || names_rearrangement(name);
         });
}

bool TorchNotes::is_folded_constant(const std::string& initializer) const {
  return !is_empty() && document_.folded_from.contains(initializer) &&
         std::ranges::none_of(sources_of(initializer), &Member::is_parameter);
}

}  // namespace tandem::onnx_format
