#include "tandem/ops/nests/nest.h"

#include <bit>
#include <map>
#include <numeric>

#include "tandem/runtime/internal/format.h"

namespace tandem::nests {

int Nest::load(const Access& access, DType dtype) {
  const auto input = static_cast<int>(std::ranges::find(loads, access) - loads.begin());
  if (input == std::ssize(loads)) {
    loads.push_back(access);
    return add({.kind = StepKind::load, .dtype = dtype, .input = input});
  }
  const auto is_it = [&](const Step& own) {
    return own.kind == StepKind::load && own.input == input;
  };
  return static_cast<int>(std::ranges::find_if(steps, is_it) - steps.begin());
}

int Nest::number(double value, DType dtype) {
  const auto found = std::ranges::find_if(steps, [&](const Step& own) {
    return own.kind == StepKind::number && own.dtype == dtype &&
           std::bit_cast<uint64_t>(own.number) == std::bit_cast<uint64_t>(value);
  });
  if (found != steps.end()) return static_cast<int>(found - steps.begin());
  return add({.kind = StepKind::number, .dtype = dtype, .number = value});
}

int64_t Nest::points() const {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

bool Nest::reduces(int axis) const {
  return std::ranges::any_of(stores, [&](const Store& store) { return store.strides[axis] == 0; });
}

int64_t Nest::lanes(int vector_bytes) const {
  const auto is_narrow = [](const Step& step) {
    return step.dtype != boolean && size_of(step.dtype) < 8;
  };
  return vector_bytes / (std::ranges::any_of(steps, is_narrow) ? 4 : 8);
}

int64_t Nest::lanes_to_cover(int axis) const {
  return static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max<int64_t>(sizes[axis], 4)));
}

bool Nest::continues(int outer, int inner) const {
  const auto is_even = [&](const Access& access) {
    return access.strides[outer] == access.strides[inner] * sizes[inner];
  };
  return outer != inner && std::ranges::all_of(loads, is_even) &&
         std::ranges::all_of(stores, is_even);
}

void Nest::drop_unit_axes() {
  Dims axes;
  for (int axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] != 1) axes.push_back(axis);
  }
  keep_axes(axes);
}

void Nest::keep_axes(const Dims& axes) {
  const auto select = [&](Dims& dims) {
    const Dims all = std::exchange(dims, axes);
    for (int64_t& axis : dims) axis = all[axis];
  };
  select(sizes);
  for_each_access([&](Access& access) { select(access.strides); });
}

namespace {

class KeyWriter {
 public:
  void add(const Statements& statements) {
    put(statements.size());
    for (const auto& [kind, nest, count, is_reversed, flag, body] : statements) {
      put(kind, count, is_reversed, flag);
      kind == Statement::Kind::nest ? add(nest) : add(body);
    }
  }

  void put(auto... given) { (words.push_back(static_cast<int64_t>(given)), ...); }
  void put_all(const auto& list) {
    put(list.size());
    for (const int64_t word : list) put(word);
  }

  std::vector<int64_t> words;

 private:
  void add(const Nest& nest) {
    put_all(nest.sizes);
    put(nest.is_vectorised, nest.partials, nest.steps.size(), nest.stores.size());
    for (const auto& [kind, dtype, op, operands, input, number] : nest.steps) {
      put(kind, dtype, reinterpret_cast<intptr_t>(op), std::bit_cast<int64_t>(number));
      kind == StepKind::load ? add(nest.loads[input]) : put_all(operands);
    }
    for (const Store& store : nest.stores) {
      add(store);
      put(store.value, store.factor, reinterpret_cast<intptr_t>(store.reducer),
          std::bit_cast<int64_t>(store.start));
    }
  }

  void add(const Access& access) {
    put(access.buffer, access.offset);
    put_all(access.strides);
    put_all(access.by_loop);
  }
};

class Printer {
 public:
  explicit Printer(const Procedure& procedure) : procedure_(&procedure) {}

  void print(const Statements& statements, int depth) {
    const std::string margin = "\n" + std::string(4 + (2 * depth), ' ');
    for (const Statement& statement : statements) {
      if (statement.kind == Statement::Kind::nest) {
        print(statement.nest, margin);
        continue;
      }
      text += margin + heading(statement, depth) + ":";
      print(statement.body, depth + 1);
    }
  }

  std::string text;

 private:
  std::string heading(const Statement& loop, int depth) {
    using enum Statement::Kind;
    if (loop.kind == range)
      return fmt::format("for n{} < {} by {}, on threads", depth, procedure_->rows, loop.count);
    if (loop.kind == repeat)
      return fmt::format("for n{} < {}{}", depth, loop.count, loop.is_reversed ? ", reversed" : "");
    return (loop.kind == while_true ? "while " : "if ") + name_of(loop.flag);
  }

  std::string name_of(int id) {
    const Buffer& buffer = procedure_->buffers[id];
    if (buffer.is_temporary())
      return fmt::format("tmp{}", numbers_.try_emplace(id, numbers_.size()).first->second);
    return fmt::format("{}{}", buffer.kind == Buffer::Kind::input ? "in" : "out", buffer.place);
  }

  std::string element_of(const Access& access) {
    std::string index;
    const auto add_terms = [&](char letter, const auto& strides) {
      for (int axis = 0; const int64_t stride : strides) {
        if (stride == 1) index += fmt::format(" + {}{}", letter, axis);
        if (stride > 1) index += fmt::format(" + {} {}{}", stride, letter, axis);
        ++axis;
      }
    };
    add_terms('n', access.by_loop);
    add_terms('i', access.strides);
    if (procedure_->buffers[access.buffer].spec.numel() == 1) return name_of(access.buffer);
    if (access.offset != 0 || index.empty()) index += fmt::format(" + {}", access.offset);
    return fmt::format("{}[{}]", name_of(access.buffer), index.substr(3));
  }

  void print(const Nest& nest, std::string margin) {
    for (int axis = 0; axis < nest.sizes.size(); ++axis)
      text += fmt::format("{}i{} < {}", axis == 0 ? margin + "for " : ", ", axis, nest.sizes[axis]);
    if (!nest.sizes.empty()) {
      text += nest.is_vectorised ? " in vectors:" : ":";
      margin += "  ";
    }
    std::vector<std::string> names;
    for (const Step& step : nest.steps) {
      if (step.kind != StepKind::op) {
        names.push_back(step.kind == StepKind::load ? element_of(nest.loads[step.input])
                                                    : fmt::format("{:.7g}", step.number));
        continue;
      }
      std::string operands;
      for (const int value : step.operands)
        operands += (operands.empty() ? "" : ", ") + names[value];
      names.push_back(fmt::format("t{}", computed_++));
      text += fmt::format("{}{} = {}({})", margin, names.back(), step.op->name, operands);
    }
    for (const Store& store : nest.stores) {
      std::string value = names[store.value];
      if (store.factor >= 0) value += " * " + names[store.factor];
      if (store.reducer != nullptr)
        value = fmt::format("reduce {}({})", store.reducer->name, value);
      text += fmt::format("{}{} = {}", margin, element_of(store), value);
    }
  }

  const Procedure* procedure_;
  std::map<int, size_t> numbers_;  // In order of appearance.
  int computed_ = 0;
};

}  // namespace

Key Procedure::key() const {
  KeyWriter writer;
  writer.put(rows, array_bytes, buffers.size());
  for (const auto& [kind, spec, place] : buffers)
    writer.put(kind, spec.dtype(), spec.numel(), place);
  writer.add(statements);
  return Key(writer.words, outputs);
}

std::string Procedure::text() const {
  Printer printer(*this);
  printer.print(statements, 0);
  return printer.text;
}

}  // namespace tandem::nests
