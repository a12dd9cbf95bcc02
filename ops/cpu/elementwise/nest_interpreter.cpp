#include "tandem/ops/cpu/elementwise/nest_interpreter.h"

#include "tandem/ops/cpu/elementwise/store_writer.h"

namespace tandem::cpu_backend {

using nests::Access;
using nests::Nest;
using nests::Statement;
using nests::Store;

// Where a call is.
struct NestInterpreter::Place {
  std::byte* first_of(const Access& access) const {
    const nests::Buffer& buffer = procedure.buffers[access.buffer];
    int64_t offset = access.offset;
    for (size_t loop = 0; loop < indices.size(); ++loop)
      offset += indices[loop] * access.by_loop[loop];
    const void* const start = buffer.is_temporary() ? buffers.workspace + buffer.place
                              : buffer.kind == nests::Buffer::Kind::input
                                  ? buffers.inputs[buffer.place]
                                  : buffers.outputs[buffer.place];
    return static_cast<std::byte*>(const_cast<void*>(start)) +
           (offset * size_of(buffer.spec.dtype()));
  }

  const nests::Procedure& procedure;
  const Buffers& buffers;
  int64_t begin, end;
  nests::ByLoop indices{};
};

class NestInterpreter::Prepared {
 public:
  Prepared(const Nest& nest, const nests::Procedure& procedure) : nest_(&nest) {
    if (nest.stores.empty()) return;
    const auto dtype_of = [&](const Access& access) {
      return procedure.buffers[access.buffer].spec.dtype();
    };
    const auto is_load = [](const nests::Step& step) { return step.kind == nests::StepKind::load; };
    const auto is_product = [](const Store& store) { return store.factor >= 0; };
    // A matmul's operands are read where they lie.
    const bool only_multiplies =
        std::ranges::all_of(nest.steps, is_load) && std::ranges::all_of(nest.stores, is_product);
    detail::Program program{Spec(f32, nest.sizes), nest.steps};
    const auto strides_of = [&](int value) {
      const nests::Step step = program.steps[value];
      if (only_multiplies) return nest.loads[step.input].strides;
      if (step.kind != nests::StepKind::op || std::ranges::count(program.outputs, value) != 0)
        value = program.apply(ops::copy, {value}, step.dtype);
      program.outputs.push_back(value);
      offsets_.push_back(bytes);
      bytes += round_up(nest.points() * size_of(step.dtype), 8);
      return program.layout.strides();
    };
    for (const Store& store : nest.stores) {
      const Strides values = strides_of(store.value);
      writers_.emplace_back(nest, store, dtype_of(store), values,
                            is_product(store) ? strides_of(store.factor) : values);
    }
    totals_ = bytes;
    bytes += 8 * std::max(nest.partials, nest.sizes.empty() ? 1 : nest.sizes.back());
    if (only_multiplies) return;
    std::vector<Spec> inputs;
    inputs.reserve(nest.loads.size());
    for (const Access& load : nest.loads)
      inputs.emplace_back(dtype_of(load), nest.sizes, load.strides);
    interpreter_ = std::make_shared<const Interpreter>(program, inputs, false);
  }

  void run(const Place& place, std::byte* values) const {
    std::array<const void*, nests::most_steps + 1> inputs;
    std::array<void*, 2 * nests::most_stores> outputs;
    inputs[0] = nullptr;
    for (size_t i = 0; i < nest_->loads.size(); ++i) inputs[i] = place.first_of(nest_->loads[i]);
    for (size_t i = 0; i < offsets_.size(); ++i) outputs[i] = values + offsets_[i];
    const Range all{0, nest_->points()};
    if (interpreter_)
      interpreter_->run(inputs[0], {inputs.data(), outputs.data(), nullptr}, {&all, 1});
    size_t output = 0;
    const auto first_of = [&](int value) {
      return static_cast<const std::byte*>(interpreter_ ? outputs[output++]
                                                        : inputs[nest_->steps[value].input]);
    };
    for (size_t i = 0; i < writers_.size(); ++i) {
      const Store& store = nest_->stores[i];
      const std::byte* const value = first_of(store.value);
      writers_[i].write(value, store.factor < 0 ? nullptr : first_of(store.factor),
                        values + totals_, place.first_of(store));
    }
  }

  int64_t bytes = 0;
  size_t following = 0;  // The next statement that is not inside this one.

 private:
  const Nest* nest_;
  std::shared_ptr<const Interpreter> interpreter_;
  std::vector<int64_t> offsets_;  // Of the program's outputs, among the values.
  int64_t totals_ = 0;
  std::vector<StoreWriter> writers_;
};

NestInterpreter::NestInterpreter(nests::Procedure procedure)
    : procedure_(std::move(procedure)), values_(round_up(procedure_.workspace_bytes, 64)) {
  const auto prepare = [&](const auto& again, const nests::Statements& statements) -> void {
    for (const Statement& statement : statements) {
      const size_t own = prepared_.size();
      value_bytes_ =
          std::max(value_bytes_, prepared_.emplace_back(statement.nest, procedure_).bytes);
      again(again, statement.body);
      prepared_[own].following = prepared_.size();
    }
  };
  prepare(prepare, procedure_.statements);
}

NestInterpreter::~NestInterpreter() = default;

void NestInterpreter::run(const Buffers& buffers, int64_t begin, int64_t end) const {
  Place place{procedure_, buffers, begin, end};
  run(procedure_.statements, place, 0, 0);
}

void NestInterpreter::run(const nests::Statements& statements, Place& place, int depth,
                          size_t first) const {
  for (const Statement& statement : statements) {
    const auto turn = [&](int64_t index) {
      place.indices[depth] = index;
      run(statement.body, place, depth + 1, first + 1);
    };
    const auto is_true = [&] { return *place.first_of({statement.flag}) != std::byte{0}; };
    const int64_t count = statement.count;
    switch (statement.kind) {
      case Statement::Kind::nest:
        prepared_[first].run(place, place.buffers.workspace + values_);
        break;
      case Statement::Kind::repeat:
        for (int64_t i = 0; i < count; ++i) turn(statement.is_reversed ? count - 1 - i : i);
        break;
      case Statement::Kind::range:
        for (; place.begin + count <= place.end; place.begin += count) turn(place.begin);
        break;
      case Statement::Kind::while_true:
        while (is_true()) turn(0);
        break;
      case Statement::Kind::if_true:
        if (is_true()) turn(0);
        break;
    }
    first = prepared_[first].following;
  }
}

}  // namespace tandem::cpu_backend
