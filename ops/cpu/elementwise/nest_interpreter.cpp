#include "tandem/ops/cpu/elementwise/nest_interpreter.h"

#include "tandem/ops/internal/primitives.h"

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
    detail::Program program{Spec(f32, nest.sizes), nest.steps};
    const auto output = [&](int value) {
      const DType dtype = program.steps[value].dtype;
      if (program.steps[value].kind != nests::StepKind::op ||
          std::ranges::count(program.outputs, value) != 0)
        value = program.apply(ops::copy, {value}, dtype);
      program.outputs.push_back(value);
      offsets_.push_back(std::exchange(bytes, bytes + round_up(nest.points() * size_of(dtype), 8)));
    };
    for (const Store& store : nest.stores) {
      output(store.value);
      if (store.factor >= 0) output(store.factor);
      writers_.emplace_back(nest, store, dtype_of(store), program.layout.strides());
    }
    totals_ = bytes;
    bytes += 8 * std::max(nest.partials, nest.sizes.empty() ? 1 : nest.sizes.back());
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
    interpreter_->run(inputs[0], {inputs.data(), outputs.data(), nullptr}, {&all, 1});
    for (size_t i = 0, output = 0; i < writers_.size(); ++i) {
      const Store& store = nest_->stores[i];
      const auto* const value = static_cast<const std::byte*>(outputs[output++]);
      const auto* const factor =
          store.factor < 0 ? nullptr : static_cast<const std::byte*>(outputs[output++]);
      writers_[i].write(value, factor, values + totals_, place.first_of(store));
    }
  }

  int64_t bytes = 0;
  size_t following = 0;  // The next statement that is not inside this one.

 private:
  // One store, a row of the last axis at a time.
  class Writer {
   public:
    Writer(const Nest& nest, const Store& store, DType dtype, const Strides& values)
        : size_(size_of(dtype)),
          length_(nest.sizes.empty() ? 1 : nest.sizes.back()),
          stride_(nest.sizes.empty() ? 1 : store.strides.back()),
          width_(stride_ == 0 ? nest.partials : length_),
          kept_(nest.sizes, outer_axes(store, false), {values, store.strides}),
          reduced_(nest.sizes, outer_axes(store, true), {values}) {
      if (store.reducer == nullptr) return;
      combine_ = store.reducer->routine(dtype, dtype);
      take_in_ = store.factor < 0 ? combine_ : ops::fma.routine(dtype, dtype);
      start_ = bits_of(store.start, dtype);
    }

    void write(const std::byte* values, const std::byte* factors, std::byte* totals,
               std::byte* target) const {
      for (int64_t row = 0; row < kept_.count(); ++row) {
        const int64_t first = kept_.offset(0, row);
        if (combine_ != nullptr) reduce(values, factors, first, totals);
        const std::byte* const from = combine_ != nullptr ? totals : values + (first * size_);
        std::byte* const to = target + (kept_.offset(1, row) * size_);
        if (stride_ <= 1) {
          std::memcpy(to, from, stride_ == 0 ? size_ : length_ * size_);
          continue;
        }
        visit_bits(size_, [&]<class T>() {
          for (int64_t i = 0; i < length_; ++i)
            std::memcpy(to + (i * stride_ * sizeof(T)), from + (i * sizeof(T)), sizeof(T));
        });
      }
    }

   private:
    static Dims outer_axes(const Store& store, bool reduced) {
      Dims axes;
      for (int axis = 0; axis + 1 < store.strides.size(); ++axis) {
        if ((store.strides[axis] == 0) == reduced) axes.push_back(axis);
      }
      return axes;
    }

    void reduce(const std::byte* values, const std::byte* factors, int64_t first,
                std::byte* totals) const {
      visit_bits(size_, [&]<class T>() {
        std::fill_n(reinterpret_cast<T*>(totals), width_, static_cast<T>(start_));
      });
      for (int64_t row = 0; row < reduced_.count(); ++row) {
        const int64_t begin = first + reduced_.offset(0, row);
        for (int64_t column = 0; column < length_; column += width_) {
          const int64_t at = (begin + column) * size_;
          using Operands = std::array<const void*, 3>;
          const Operands operands = factors != nullptr ? Operands{values + at, factors + at, totals}
                                                       : Operands{totals, values + at};
          take_in_(operands.data(), totals, std::min(width_, length_ - column));
        }
      }
      for (int64_t half = stride_ == 0 ? width_ / 2 : 0; half > 0; half /= 2) {
        const std::array<const void*, 2> halves{totals, totals + (half * size_)};
        combine_(halves.data(), totals, half);
      }
    }

    int64_t size_, length_, stride_, width_;
    Loops kept_, reduced_;
    Routine take_in_ = nullptr, combine_ = nullptr;
    uint64_t start_ = 0;
  };

  const Nest* nest_;
  std::shared_ptr<const Interpreter> interpreter_;
  std::vector<int64_t> offsets_;  // Of the program's outputs, among the values.
  int64_t totals_ = 0;
  std::vector<Writer> writers_;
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
