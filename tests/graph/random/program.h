// Seeded programs of ops, views, broadcasts, Variables, gradients and loops. An instruction makes
// its operands fit, so any part of a program is a program too, and that is how one shrinks.
#pragma once

#include <random>

#include "tandem/tests/support/checks.h"

struct RandomProgram;

/// One run of a program: what its instructions draw on.
class Machine {
 public:
  Machine(const std::vector<Variable>& variables, const RandomProgram& program)
      : program(&program), variables_(&variables) {}

  /// Makes `persistent` the tape, and `x` the input.
  void begin(td::Tape& persistent, const Tensor& x);

  /// Below `count`, from the present instruction's own seed.
  int64_t draw(int64_t count) { return static_cast<int64_t>(random() % count); }
  bool flip() { return draw(2) == 0; }
  int64_t side();
  int axis(const Tensor& x) { return static_cast<int>(draw(x.rank())); }
  const Variable& variable() { return (*variables_)[draw(std::ssize(*variables_))]; }

  /// `x`, or as many of its elements as fill `shape`, in one of several layouts.
  Tensor fitted(const Tensor& x, const Shape& shape);
  /// The same, for a shape that broadcasts to `shape`.
  Tensor broadcasting(const Tensor& x, Shape shape);

  /// `x` with an axis or more, and not too large.
  Tensor as_operand(const Tensor& x);

  const RandomProgram* program;
  int depth = 0;  ///< Of the loops and branches around the present instruction.
  std::minstd_rand random;
  td::Tape* tape = nullptr;  ///< Persistent. It has seen the input and every Variable.
  Tensor input;
  Tensor other, captured;  ///< Either may be the input itself, and is otherwise shaped like it.

 private:
  const std::vector<Variable>* variables_;
};

struct Kind {
  const char* name;
  /// Whether a rounding error stays small in its result and its gradient.
  bool is_smooth;
  /// Operands have an axis or more, and are not empty.
  Tensor (*run)(Machine& m, const Tensor& a, const Tensor& b);
};
std::span<const Kind> general_kinds();
std::span<const Kind> image_kinds();
/// Short axes are the components of vectors, and the sides of tiny matrices.
std::span<const Kind> short_axis_kinds();
/// Their bodies are a few more of the program's kinds.
std::span<const Kind> control_kinds();

enum class Theme : uint8_t {
  network,     ///< General and image kinds.
  simulation,  ///< All but the image kinds, on sides of 1 to 7 and a few longer ones.
};
std::vector<Kind> kinds_for(Theme theme);

struct Instruction {
  const Kind* kind;
  int id;    ///< Its first position, from 1. The input is 0.
  int a, b;  ///< Ids. One that has been removed stands for the latest before it.
  unsigned seed;
};

struct RandomProgram {
  RandomProgram(unsigned seed, std::span<const Kind> kinds, Theme theme = Theme::network);

  std::vector<Variable> make_variables() const;
  Tensor make_input(int call) const;
  /// Gives a few of the values. `listing` receives a line for each instruction.
  Tensors run(const std::vector<Variable>& variables, const Tensor& input, const Tensor& other,
              const Tensor& captured, std::string* listing = nullptr) const;

  unsigned seed;
  /// It then has only smooth instructions, in f64, and may be compared within a tolerance.
  bool is_smooth;
  Theme theme;
  td::DType dtype;
  int64_t largest_side;
  std::span<const Kind> kinds;
  std::vector<Instruction> instructions;
};

/// The smallest program found that still `fails`: no instruction can go, and no side shrink.
RandomProgram shrunk(RandomProgram program, const std::function<bool(const RandomProgram&)>& fails);
