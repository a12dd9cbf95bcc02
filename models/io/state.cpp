#include "tandem/models/io/internal/state.h"

#include <fmt/ranges.h>

#include <cstring>
#include <set>

#include "tandem/models/io/internal/migration.h"
#include "tandem/models/io/internal/names.h"
#include "tandem/models/io/internal/tensor_store.h"
#include "tandem/ops/join.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::detail {
namespace {

// What DataParallel, torch.compile, FSDP, activation checkpointing and GPT-2's language-model head
// put before the names of a module that they wrap, at any depth.
constexpr std::array<std::string_view, 5> wrappers{"module.", "_orig_mod.", "_fsdp_wrapped_module.",
                                                   "_checkpoint_wrapped_module.", "transformer."};

std::string unwrapped(std::string_view name) {
  std::string plain;
  while (!name.empty()) {
    const std::string_view part = name.substr(0, std::min(name.find('.'), name.size() - 1) + 1);
    if (std::ranges::count(wrappers, part) == 0) plain += part;
    name.remove_prefix(part.size());
  }
  return plain;
}

bool is_count(const nn::NamedVariable& entry) {
  const Spec& spec = entry.variable.spec();
  return entry.name.ends_with("/step") && spec.dtype() == i64 && spec.rank() == 1;
}

// An optimizer keeps its counts of steps in one vector, which it lists under each parameter's name.
// A file has each count alone, so that the parameters' order does not matter.
class CountsApart {
 public:
  explicit CountsApart(std::vector<nn::NamedVariable> all) : state(std::move(all)) {
    std::map<uint64_t, std::vector<Variable*>> listings;
    for (nn::NamedVariable& entry : state) {
      if (is_count(entry)) listings[entry.variable.id()].push_back(&entry.variable);
    }
    for (const auto& [id, places] : listings) {
      if (places[0]->spec().numel() != std::ssize(places)) continue;
      auto& [whole, parts] = vectors_.emplace_back(*places[0], std::vector<Variable>());
      for (int64_t i = 0; i < std::ssize(places); ++i)
        *places[i] = parts.emplace_back(slice(whole, 0, i, i + 1), false);
    }
  }

  void write_back() const {
    for (const auto& [whole, parts] : vectors_)
      whole.assign(concat(TensorList(parts.begin(), parts.end())));
  }

  std::vector<nn::NamedVariable> state;

 private:
  std::vector<std::pair<Variable, std::vector<Variable>>> vectors_;
};

// Each name that the file answers to, with its tensor's. Of a tied weight, safetensors stores one
// name, and notes the others in the metadata.
std::map<std::string, std::string> stored_names(const TensorStore& store) {
  std::map<std::string, std::string> names;
  for (const auto& [name, entry] : store.entries()) names[name] = name;
  for (const auto& [name, tensor] : store.metadata()) {
    if (store.entries().contains(tensor)) names.try_emplace(name, tensor);
  }
  return names;
}

// In format version 1, the nearest `step` above a parameter's name counts for all parameters.
void add_shared_counts(std::map<std::string, std::string>& names, const TensorStore& store,
                       const std::vector<nn::NamedVariable>& state) {
  for (const nn::NamedVariable& entry : state) {
    if (!is_count(entry)) continue;
    const std::string name = as_utf8(entry.name);
    for (size_t end = name.rfind('/'); end != std::string::npos;) {
      end = name.substr(0, end).rfind('/');
      const std::string shared = name.substr(0, end + 1) + "step";
      if (store.entries().contains(shared)) names.try_emplace(name, shared);
    }
  }
}

// Finds the Variable that a file's name means.
class ModelNames {
 public:
  explicit ModelNames(const std::vector<nn::NamedVariable>& state) {
    for (const nn::NamedVariable& entry : state) {
      exact_[as_utf8(entry.name)] = &entry;
      plain_.emplace(unwrapped(entry.name), &entry);
    }
  }

  const nn::NamedVariable* find(const std::string& name) const {
    for (std::string rest = name;; rest.erase(0, rest.find('.') + 1)) {
      if (const auto found = exact_.find(rest); found != exact_.end()) return found->second;
      if (std::ranges::count(wrappers, rest.substr(0, rest.find('.') + 1)) == 0) break;
    }
    std::string plain = unwrapped(name);
    // GPT-2's last layer is its token embedding.
    if (plain == "lm_head.weight" && !plain_.contains(plain)) plain = "wte.weight";
    return plain_.count(plain) == 1 ? plain_.find(plain)->second : nullptr;
  }

 private:
  std::map<std::string, const nn::NamedVariable*> exact_;
  std::multimap<std::string, const nn::NamedVariable*> plain_;
};

bool fits(const Spec& stored, const nn::NamedVariable& wanted) {
  const Spec& spec = wanted.variable.spec();
  return (stored.shape() == spec.shape() || (is_count(wanted) && stored.rank() == 0)) &&
         is_float(stored.dtype()) == is_float(spec.dtype());
}

std::string summary(const char* problem, const std::vector<std::string>& cases) {
  if (cases.empty()) return "";
  const size_t shown = std::min<size_t>(cases.size(), 3);
  return fmt::format("\n  {} {}: {}{}", cases.size(), problem,
                     printable(fmt::to_string(fmt::join(std::span(cases).first(shown), ", "))),
                     shown < cases.size() ? ", ..." : "");
}

// A Variable, and the tensors that the file has for it.
struct Source {
  Variable variable;
  std::set<std::string> tensors = {};
};

std::map<uint64_t, Source> match(const std::vector<nn::NamedVariable>& state,
                                 const TensorStore& store, const std::filesystem::path& path,
                                 std::string_view problem,
                                 const std::function<bool(const std::string&)>& is_ignored) {
  const ModelNames model(state);
  std::map<uint64_t, Source> sources;
  std::set<std::string> known;
  std::vector<std::string> misfits;
  std::map<std::string, std::string> names = stored_names(store);
  add_shared_counts(names, store, state);
  for (const auto& [name, tensor] : names) {
    const nn::NamedVariable* entry = model.find(name);
    const bool is_own = entry != nullptr && unwrapped(entry->name) == unwrapped(name);
    const bool is_wanted =
        entry != nullptr && !is_ignored(entry->name) && (is_own || !is_ignored(unwrapped(name)));
    if (entry != nullptr || is_ignored(name) || is_ignored(unwrapped(name)) ||
        name.ends_with("num_batches_tracked"))
      known.insert(tensor);
    if (!is_wanted) continue;
    const Variable& variable = entry->variable;
    sources.try_emplace(variable.id(), Source{variable}).first->second.tensors.insert(tensor);
    if (const Spec spec = store.spec(tensor); !fits(spec, *entry))
      misfits.push_back(fmt::format("{} (file {}, model {})", entry->name, spec, variable.spec()));
  }
  std::vector<std::string> missing;
  for (const auto& [name, variable] : state) {
    if (!is_ignored(name) && !sources.contains(variable.id())) missing.push_back(name);
  }
  std::vector<std::string> unexpected;
  for (const auto& [name, entry] : store.entries()) {
    if (!known.contains(name)) unexpected.push_back(name);
  }
  if (missing.empty() && misfits.empty() && unexpected.empty()) return sources;
  if (!missing.empty() && path.filename().string().find("-of-0") != std::string::npos)
    problem = "is one shard of several; give the .safetensors.index.json that lists them";
  fail("{}: {}{}{}{}", path.string(), problem, summary("of another shape or dtype", misfits),
       summary("missing from the file", missing), summary("unknown to the model", unexpected));
}

Tensor read_value(const Source& source, const TensorStore& store,
                  const std::filesystem::path& path) {
  const Spec& spec = source.variable.spec();
  const auto read = [&](const std::string& name) {
    return contiguous(broadcast_to(cast(store.read(name), spec.dtype()), spec.shape()));
  };
  const std::string& first = *source.tensors.begin();
  const Tensor value = read(first);
  for (const std::string& other : source.tensors) {
    if (other != first && spec.bytes() != 0 &&
        std::memcmp(read(other).data(), value.data(), spec.bytes()) != 0) {
      fail(
          "{}: '{}' and '{}' have different values, but are one tied weight in the model; untie "
          "it, or leave one of them out",
          path.string(), first, other);
    }
  }
  return with_memory_order(value, spec.memory_order());
}

}  // namespace

void load_state(const std::vector<nn::NamedVariable>& state, const std::filesystem::path& path,
                std::string_view problem,
                const std::function<bool(const std::string&)>& is_ignored) {
  const TensorStore store(path);
  const CountsApart apart(state);
  load_or_migrate(apart.state, store, is_ignored, [&](const auto& stored, const auto& passes_over) {
    std::vector<std::pair<Variable, Tensor>> values;
    for (const auto& [id, source] : match(stored, store, path, problem, passes_over))
      values.emplace_back(source.variable, read_value(source, store, path));
    for (const auto& [variable, value] : values) variable.assign(value);
  });
  apart.write_back();
}

std::optional<Spec> stored_spec(const std::filesystem::path& path, std::string_view name) {
  const TensorStore store(path);
  for (const auto& [stored, tensor] : stored_names(store)) {
    if (unwrapped(stored) == name) return store.spec(tensor);
  }
  return std::nullopt;
}

TensorFile contents_of(const std::vector<nn::NamedVariable>& state,
                       const std::filesystem::path& path) {
  const NoGrad no_grad;
  const CountsApart apart(state);
  TensorFile contents;
  for (const auto& [name, variable] : apart.state) {
    if (!contents.tensors.emplace(as_utf8(name), variable.value()).second) {
      fail("{}: two Variables are named '{}'; give each member its own name", path.string(), name);
    }
  }
  return contents;
}

}  // namespace tandem::detail
