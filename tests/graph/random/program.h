// Seeded programs of ops, views, broadcasts, Variables and gradients. An instruction makes its
// operands fit, so any part of a program is a program too, and that is how one shrinks.
#pragma once

#include <random>

#include "tandem/tests/support/checks.h"

/// One run of a program: what its instructions draw on.
class Machine {
 public:
  Machine(const std::vector<Variable>& variables, td::Tape& tape, int64_t largest_side)
      : tape(&tape), variables_(&variables), largest_side_(largest_side) {}

  /// Below `count`, from the present instruction's own seed.
  int64_t draw(int64_t count) { return static_cast<int64_t>(random() % count); }
  bool flip() { return draw(2) == 0; }
  int64_t side() { return 1 + draw(largest_side_); }
  int axis(const Tensor& x) { return static_cast<int>(draw(x.rank())); }
  const Variable& variable() { return (*variables_)[draw(std::ssize(*variables_))]; }

  /// `x`, or as many of its elements as fill `shape`, in one of several layouts.
  Tensor fitted(const Tensor& x, const Shape& shape);
  /// The same, for a shape that broadcasts to `shape`.
  Tensor broadcasting(const Tensor& x, Shape shape);

  std::minstd_rand random;
  td::Tape* tape;  ///< Persistent. It has seen the input and every Variable.
  Tensor input;
  Tensor other, captured;  ///< Either may be the input itself, and is otherwise shaped like it.

 private:
  const std::vector<Variable>* variables_;
  int64_t largest_side_;
};

struct Kind {
  const char* name;
  /// Whether a rounding error stays small in its result and its gradient.
  bool is_smooth;
  /// Operands have an axis or more, and are not empty.
  Tensor (*run)(Machine& m, const Tensor& a, const Tensor& b);
};
std::span<const Kind> all_kinds();

struct Instruction {
  const Kind* kind;
  int id;    ///< Its first position, from 1. The input is 0.
  int a, b;  ///< Ids. One that has been removed stands for the latest before it.
  unsigned seed;
};

struct RandomProgram {
  RandomProgram(unsigned seed, std::span<const Kind> kinds);

  std::vector<Variable> make_variables() const;
  Tensor make_input(int call) const;
  /// Gives a few of the values. `listing` receives a line for each instruction.
  Tensors run(const std::vector<Variable>& variables, const Tensor& input, const Tensor& other,
              const Tensor& captured, std::string* listing = nullptr) const;

  unsigned seed;
  /// It then has only smooth instructions, in f64, and may be compared within a tolerance.
  bool is_smooth;
  int64_t largest_side;
  std::vector<Instruction> instructions;
};

/// The smallest program found that still `fails`: no instruction can go, and no side shrink.
RandomProgram shrunk(RandomProgram program, const std::function<bool(const RandomProgram&)>& fails);
