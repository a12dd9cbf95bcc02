#include "tandem/models/io/internal/migration.h"

#include <charconv>
#include <set>

#include "tandem/models/io/internal/names.h"
#include "tandem/models/io/internal/origin.h"
#include "tandem/models/io/internal/state.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/create.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::detail {
namespace {

using nn::NamedVariable;

// A weight or a buffer that has an origin.
struct Imported {
  NamedVariable entry;
  std::string path;
  Origin* origin;
};

// A name such as training/optimizer/fc.bias/exp_avg, in parts.
struct Slot {
  std::string before, owner, after;
};

// The longest owner that `is_owner` accepts, since a weight's name may have slashes too.
std::optional<Slot> slot_of(const std::string& name, const NameTest& is_owner) {
  if (!name.starts_with(training_prefix)) return std::nullopt;
  const size_t end = name.rfind('/');
  for (size_t slash = name.find('/'); slash < end; slash = name.find('/', slash + 1)) {
    const std::string owner = name.substr(slash + 1, end - slash - 1);
    if (is_owner(owner)) return Slot{name.substr(0, slash + 1), owner, name.substr(end)};
  }
  return std::nullopt;
}

// Or -1.
int64_t number_in(const std::string& text) {
  int32_t number = -1;
  const char* end = text.data() + text.size();
  return std::from_chars(text.data(), end, number).ptr == end ? number : -1;
}

Variable blank(const Variable& like, const Shape& shape) {
  const Spec spec = like.spec().dense(compute_dtype(like.dtype()), shape);
  return Variable(full_like(spec, 0), false);
}

void set_offset(TiedCopy& copy, const Tensor& offset) {
  if (!copy.offset) {
    if (!any(offset != 0).item<bool>()) return;
    // From zeros, to which an UndoLog goes back.
    copy.offset.emplace(full_like(offset.spec().dense(offset.dtype(), copy.shape), 0), false);
    copy.has_offset.set(true);
  }
  copy.offset->assign(offset);
}

// The Variables that a file is read into, and the conversions that follow.
class Layout {
 public:
  Layout(const std::vector<NamedVariable>& state, const std::vector<Imported>& imported,
         const TensorStore& store, const NameTest& is_ignored, bool is_former)
      : store_(&store), is_ignored_(&is_ignored) {
    std::set<uint64_t> converted;
    for (const Imported& weight : imported) {
      by_name_[weight.entry.name] = &weight;
      if (is_former) {
        converted.insert(weight.entry.variable.id());
        add_former_weight(weight);
      }
      for (TiedCopy& copy : weight.origin->copies) {
        if (copy.offset) converted.insert(copy.offset->id());
        add_copy(weight, copy, is_former);
      }
    }
    if (is_former) find_numbered(state, imported);
    for (const NamedVariable& entry : state) {
      if (!converted.contains(entry.variable.id()) && !(is_former && add_former_slot(entry)))
        stored_.push_back(entry);
    }
  }

  void read(const ExactLoad& load) const {
    const NameTest is_dropped = [&](const std::string& owner) { return dropped_.contains(owner); };
    load(stored_, [&](const std::string& name) {
      return !scratch_.contains(name) &&
             ((*is_ignored_)(name) || left_out_.contains(name) || slot_of(name, is_dropped));
    });
    for (const std::function<void()>& convert : conversions_) convert();
  }

 private:
  // Where the file's tensor of that name will be.
  Variable stored_as(const std::string& name, const Variable& like) {
    const auto [place, is_new] = scratch_.try_emplace(name, like.clone());
    if (is_new) stored_.push_back({name, place->second});
    return place->second;
  }

  void convert(const Variable& variable, std::function<Tensor()> value) {
    conversions_.emplace_back(
        [variable, value = std::move(value)] { variable.assign(cast(value(), variable.dtype())); });
  }

  void add_former_weight(const Imported& weight) {
    const auto& [name, variable] = weight.entry;
    const std::optional<Former>& former = weight.origin->former;
    const std::string former_name = former ? weight.path + former->name : "";
    if (former && (former_name != name || !variable.trainable())) dropped_.insert(former_name);
    if ((*is_ignored_)(name)) {
      if (former) left_out_.insert(former_name);
    } else if (former) {
      // Of those that were one, some may have 16 bits and some more.
      const bool is_wide = variable.dtype() == compute_dtype(variable.dtype());
      const Variable stored =
          stored_as(former_name, is_wide ? variable : blank(variable, variable.shape()));
      convert(variable, [stored] { return stored.value(); });
    } else {
      convert(variable, [constant = weight.origin->constant] { return constant; });
    }
  }

  void add_copy(const Imported& weight, TiedCopy& copy, bool is_former) {
    const std::string name = weight.path + (is_former ? copy.former.name : copy.offset_name);
    const Variable& variable = weight.entry.variable;
    if (is_former) dropped_.insert(name);
    if ((*is_ignored_)(weight.entry.name) || (*is_ignored_)(name)) {
      left_out_.insert(name);
    } else if (is_former) {
      const Variable stored = stored_as(name, blank(variable, copy.shape));
      conversions_.emplace_back([&copy, stored, variable] {
        const Tensor own = cast(variable, stored.dtype());
        const Tensor rounded = cast(cast(stored, variable.dtype()), stored.dtype());
        set_offset(copy, rounded - (copy.is_transposed ? transpose(own) : own));
      });
    } else if (const bool has_one = store_->entries().contains(as_utf8(name));
               has_one || copy.offset) {
      const Variable none = blank(variable, copy.shape);
      conversions_.emplace_back(
          [&copy, offset = has_one ? stored_as(name, none) : none] { set_offset(copy, offset); });
    }
  }

  // An optimizer lists a parameter under its index if it is not told the name. The model's
  // parameters are then taken to come first, and any others to follow.
  void find_numbered(const std::vector<NamedVariable>& state,
                     const std::vector<Imported>& imported) {
    for (const Imported& weight : imported) {
      const Origin& origin = *weight.origin;
      if (origin.number >= 0) parameters_[origin.number] = &weight;
      if (origin.former) former_count_ = std::max(former_count_, origin.former->number + 1);
      for (const TiedCopy& copy : origin.copies)
        former_count_ = std::max(former_count_, copy.former.number + 1);
    }
    std::set<int64_t> numbers;
    for (const NamedVariable& entry : state) {
      if (const auto slot = slot_of(entry.name, is_number)) numbers.insert(number_in(slot->owner));
    }
    is_numbered_ = !parameters_.empty() && std::ranges::all_of(parameters_, [&](const auto& own) {
      return numbers.contains(own.first) && !by_name_.contains(std::to_string(own.first));
    });
    for (int64_t i = 0; is_numbered_ && i < former_count_; ++i) dropped_.insert(std::to_string(i));
  }

  static bool is_number(const std::string& owner) { return number_in(owner) >= 0; }

  bool has_state_of(const std::string& before, const std::string& owner) const {
    const std::string start = as_utf8(before + owner + "/");
    const auto next = store_->entries().lower_bound(start);
    return next != store_->entries().end() && next->first.starts_with(start);
  }

  // False if `entry` is no part of an optimizer's state that has changed its name or its meaning.
  bool add_former_slot(const NamedVariable& entry) {
    const std::optional<Slot> slot = slot_of(entry.name, [&](const std::string& owner) {
      return by_name_.contains(owner) || is_number(owner);
    });
    if (!slot) return false;
    if (by_name_.contains(slot->owner)) {
      add_slot(entry.variable, *slot, *by_name_.at(slot->owner));
      return true;
    }
    const int64_t number = number_in(slot->owner);
    if (number >= std::ssize(parameters_)) {
      const std::string owner = std::to_string(number - std::ssize(parameters_) + former_count_);
      if (!has_state_of(slot->before, owner)) return false;
      const Variable stored = stored_as(slot->before + owner + slot->after, entry.variable);
      convert(entry.variable, [stored] { return stored.value(); });
      return true;
    }
    if (!is_numbered_ || !parameters_.contains(number)) return false;
    add_slot(entry.variable, *slot, *parameters_.at(number));
    return true;
  }

  // A weight's gradient is the sum of those of its copies, and so are its moments. With no state
  // in the file, it starts afresh.
  void add_slot(const Variable& variable, const Slot& slot, const Imported& weight) {
    const auto source = [&](const Former& former, const Variable& like) -> std::optional<Variable> {
      const bool is_named = slot.owner == weight.entry.name;
      const std::string owner =
          is_named ? weight.path + former.name : std::to_string(former.number);
      if (former.number < 0 || (owner != slot.owner && !has_state_of(slot.before, owner)))
        return std::nullopt;
      return stored_as(slot.before + owner + slot.after, like);
    };
    const Origin& origin = *weight.origin;
    std::optional<Variable> own = origin.former ? source(*origin.former, variable) : std::nullopt;
    const bool is_moment = is_float(variable.dtype());
    std::vector<std::pair<Variable, bool>> copies;
    for (const TiedCopy& copy : origin.copies) {
      const auto stored = source(copy.former, is_moment ? blank(variable, copy.shape) : variable);
      if (stored && is_moment) copies.emplace_back(*stored, copy.is_transposed);
      if (stored && !is_moment && !own) own = stored;
    }
    convert(variable, [own, copies, spec = variable.spec()] {
      Tensor total = own ? own->value() : full_like(spec, 0);
      for (const auto& [copy, is_transposed] : copies)
        total += is_transposed ? transpose(copy) : sum(copy, {0}, true);
      return total;
    });
  }

  const TensorStore* store_;
  const NameTest* is_ignored_;
  std::map<std::string, const Imported*> by_name_;
  std::map<int64_t, const Imported*> parameters_;
  int64_t former_count_ = 0;
  bool is_numbered_ = false;

  std::vector<NamedVariable> stored_;
  std::map<std::string, Variable> scratch_;
  std::set<std::string> left_out_;
  std::set<std::string> dropped_;  // Those whose optimizer state may go unread.
  std::vector<std::function<void()>> conversions_;
};

}  // namespace

void load_or_migrate(const std::vector<NamedVariable>& state, const TensorStore& store,
                     const NameTest& is_ignored, const ExactLoad& load) {
  std::vector<Imported> imported;
  for (const NamedVariable& entry : state) {
    if (const std::optional<std::string> path = path_of_import(entry))
      imported.push_back({entry, *path, origin_of(entry.variable)});
  }
  if (imported.empty()) {
    load(state, is_ignored);
    return;
  }
  const NoGrad no_grad;
  // Only a checkpoint says which release wrote it.
  const auto version = store.metadata().find("tandem.format_version");
  const bool is_checkpoint = version != store.metadata().end();
  const bool is_former = is_checkpoint && version->second == "1";
  try {
    Layout(state, imported, store, is_ignored, is_former).read(load);
  } catch (const Error&) {
    if (is_checkpoint && !is_former) throw;
    const std::exception_ptr likelier = std::current_exception();
    try {
      Layout(state, imported, store, is_ignored, !is_former).read(load);
    } catch (const Error&) {
      std::rethrow_exception(likelier);
    }
  }
}

}  // namespace tandem::detail
