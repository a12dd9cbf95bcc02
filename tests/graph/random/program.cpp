#include "tandem/tests/graph/random/program.h"

#include <map>

namespace {

constexpr int64_t most_elements = 6000;

// One of a simulation's sides in six is long enough for whole vectors, and a tail.
int64_t random_side(std::minstd_rand& random, const RandomProgram& program) {
  const bool is_long = program.theme == Theme::simulation && random() % 6 == 0;
  return 1 + static_cast<int64_t>(random() % (program.largest_side * (is_long ? 7 : 1)));
}

Shape random_shape(std::minstd_rand& random, const RandomProgram& program) {
  const unsigned most_axes = program.theme == Theme::simulation ? 3 : 4;
  Shape shape = Shape::filled(1 + static_cast<int>(random() % most_axes), 1);
  for (int64_t& size : shape) size = random_side(random, program);
  return shape;
}

// Neighbouring seeds would start alike.
std::minstd_rand engine(unsigned seed, unsigned stream) {
  std::seed_seq words{seed, stream};
  return std::minstd_rand(words);
}

}  // namespace

std::vector<Kind> kinds_for(Theme theme) {
  std::vector<Kind> kinds;
  for (const std::span<const Kind> group :
       theme == Theme::network ? std::vector{general_kinds(), image_kinds()}
                               : std::vector{general_kinds(), short_axis_kinds(), control_kinds()})
    kinds.insert(kinds.end(), group.begin(), group.end());
  return kinds;
}

void Machine::begin(td::Tape& persistent, const Tensor& x) {
  tape = &persistent;
  tape->watch(input = x);
  for (const Variable& variable : *variables_) variable.value();
}

int64_t Machine::side() { return random_side(random, *program); }

Tensor Machine::as_operand(const Tensor& x) {
  // In a trace, a branch that is not taken may have made it tracked, which a later watch would
  // tell.
  if (program->theme == Theme::simulation && program->is_smooth) tape->watch(x);
  if (x.rank() == 0) return td::reshape(x, {1});
  return x.numel() > most_elements || x.rank() > 5 ? fitted(x, {side(), side()}) : x;
}

Tensor Machine::fitted(const Tensor& x, const Shape& shape) {
  if (x.shape() == shape) return x;
  const int64_t count = td::Spec(td::f32, shape).numel();
  const int64_t copies = (count / x.numel()) + 1;
  const Tensor many =
      x.numel() >= count ? x : td::broadcast_to(td::flatten(x), {copies, x.numel()});
  const int64_t begin = draw(many.numel() - count + 1);
  const Tensor taken = td::slice(td::flatten(many), 0, begin, begin + count);
  if (draw(3) != 0) return td::reshape(taken, shape);
  Shape reversed = shape;
  std::ranges::reverse(reversed);
  return td::transpose(td::reshape(taken, reversed));
}

Tensor Machine::broadcasting(const Tensor& x, Shape shape) {
  if (td::broadcast_shapes(x.shape(), shape) == shape) return x;
  for (int64_t& size : shape) size = draw(4) == 0 ? 1 : size;
  while (!shape.empty() && draw(5) == 0) shape.erase(0);
  return fitted(x, shape);
}

RandomProgram::RandomProgram(unsigned seed, std::span<const Kind> kinds, Theme theme)
    : seed(seed),
      is_smooth(seed % 3 == 0),
      theme(theme),
      dtype(is_smooth || (theme == Theme::simulation && seed % 9 > 5) ? td::f64 : td::f32),
      largest_side(theme == Theme::simulation ? 7 : 4 << (seed % 7 == 0 ? 1 : 0)),
      kinds(kinds) {
  std::minstd_rand random = engine(seed, 0);
  const auto below = [&](size_t count) { return static_cast<int>(random() % count); };
  for (const int count = 5 + below(26); std::ssize(instructions) < count;) {
    const Kind& kind = kinds[below(kinds.size())];
    const int id = 1 + static_cast<int>(instructions.size());
    // Mostly recent values, so that chains form.
    const auto operand = [&] { return id - 1 - below(below(3) == 0 ? id : std::min(id, 2)); };
    if (kind.is_smooth || !is_smooth)
      instructions.push_back({&kind, id, operand(), operand(), static_cast<unsigned>(random())});
  }
}

std::vector<Variable> RandomProgram::make_variables() const {
  std::minstd_rand random = engine(seed, 1);
  const td::Generator generator(seed);
  std::vector<Variable> variables;
  for (int i = 0; i < 3; ++i) {
    const Tensor value = td::randn(random_shape(random, *this), dtype, generator);
    variables.emplace_back(i == 0 ? td::transpose(value) : value);
  }
  return variables;
}

Tensor RandomProgram::make_input(int call) const {
  std::minstd_rand random = engine(seed, 2);
  const Tensor input = td::randn(random_shape(random, *this), dtype, td::Generator(~seed + call));
  return seed % 4 == 0 ? td::transpose(input) : input;
}

Tensors RandomProgram::run(const std::vector<Variable>& variables, const Tensor& input,
                           const Tensor& other, const Tensor& captured,
                           std::string* listing) const {
  td::Tape tape{td::persistent};
  Machine machine(variables, *this);
  machine.begin(tape, input);
  machine.other = other;
  machine.captured = captured;
  std::map<int, Tensor> values{{0, input}};
  Tensors results;
  for (const auto& [kind, id, a_id, b_id, own_seed] : instructions) {
    machine.random.seed(own_seed);
    const auto& [a_name, a] = *std::prev(values.upper_bound(a_id));
    const auto& [b_name, b] = *std::prev(values.upper_bound(b_id));
    const Tensor value = machine.as_operand(kind->run(machine, a, b));
    if (own_seed % 4 == 0 || id == instructions.back().id) results.push_back(value);
    if (listing != nullptr) {
      *listing += "%" + std::to_string(id) + " = " + kind->name + "(%" + std::to_string(a_name) +
                  ", %" + std::to_string(b_name) + "): " + to_string(value.spec()) + "\n";
    }
    values[id] = value;
  }
  return results;
}

RandomProgram shrunk(RandomProgram program,
                     const std::function<bool(const RandomProgram&)>& fails) {
  const auto keeps = [&](const RandomProgram& smaller) {
    const bool still_fails = fails(smaller);
    if (still_fails) program = smaller;
    return still_fails;
  };
  for (bool has_shrunk = true; std::exchange(has_shrunk, false);) {
    for (auto index = std::ssize(program.instructions) - 1; index >= 0; --index) {
      RandomProgram smaller = program;
      smaller.instructions.erase(smaller.instructions.begin() + index);
      has_shrunk |= keeps(smaller);
    }
    for (int64_t side = 1; side < program.largest_side; ++side) {
      RandomProgram smaller = program;
      smaller.largest_side = side;
      has_shrunk |= keeps(smaller);
    }
  }
  return program;
}
