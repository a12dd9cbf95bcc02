#include <cfenv>
#include <cmath>

#include "tandem/tests/graph/random/program.h"

namespace {

enum class Nests : uint8_t { none, interpreted, generated };

// One program in four has some passes off. Only a smooth one gets those that change the rounding.
td::TraceOptions options_for(const RandomProgram& program, Nests nests) {
  std::minstd_rand random(program.seed * 7919UL);
  td::TraceOptions options{.fuse_loops = nests != Nests::none,
                           .generate_code = nests != Nests::interpreted,
                           .poison_dead_memory = true};
  for (bool* pass : {&options.remove_dead_code, &options.merge_common_subexpressions,
                     &options.fold_constants, &options.fuse_epilogues, &options.fuse_elementwise,
                     &options.reuse_in_place, &options.plan_memory})
    *pass = program.seed % 4 != 1 || random() % 3 != 0;
  options.compute_only_slices = options.fold_batch_norm = options.pool_before_pointwise =
      program.is_smooth;
  if (program.seed % 5 < 2) options.recompute_above_bytes = 0;
  return options;
}

// Other threads, kernels or rounding for as long as it lives, in one call of two.
class OtherSettings {
 public:
  explicit OtherSettings(unsigned choice) {
    if (choice % 2 == 0) return;
    td::set_num_threads(1 + static_cast<int>(choice / 2 % 3));
    td::set_winograd(choice / 6 % 2 == 0);
    if (choice / 12 % 2 == 0) std::fesetround(FE_TOWARDZERO);
  }
  ~OtherSettings() {
    td::set_num_threads(0);
    td::set_winograd(true);
    std::fesetround(FE_TONEAREST);
  }
  OtherSettings(const OtherSettings&) = delete;
  OtherSettings& operator=(const OtherSettings&) = delete;
};

// Gradients of some results, with respect to the input, the Variables and one result.
void add_gradients(td::Tape& tape, const Tensors& results, const Tensor& input,
                   const std::vector<Variable>& variables, std::minstd_rand& random, Theme theme,
                   Tensors& seen) {
  Tensor loss = td::sum(td::sin(results.back()));
  for (const Tensor& result : results) {
    if (random() % 3 == 0) loss += td::sum(td::cos(result));
  }
  const Tensor& between = results[random() % results.size()];
  // A tape tracks a traced branch's result if either branch needs it to, and the one that is not
  // taken gives zeros. So a late watch, or an absent gradient, would tell the modes apart.
  const bool has_branches = theme == Theme::simulation;
  td::PoolVector<td::GradientSource> sources;
  if (!has_branches) {
    tape.watch(between);
    sources.emplace_back(between);
  }
  if (random() % 3 != 0) sources.emplace_back(input);
  for (const Variable& variable : variables) {
    if (variable.trainable() && random() % 2 == 0) sources.emplace_back(variable);
  }
  for (const Tensor& gradient :
       has_branches ? tape.gradient(loss, sources) : tape.gradient_if_any(loss, sources))
    seen.push_back(gradient.defined() ? gradient : td::zeros({0}));
}

// For each tensor, the positions of those that a tape takes it to be, as one gradient.
void add_identities(const Tensors& tensors, Tensors& seen) {
  td::Tape tape;
  Tensor total = td::zeros({}, td::f64);
  for (const Tensor& tensor : tensors) tape.watch(tensor);
  for (size_t i = 0; i < tensors.size(); ++i)
    total += td::sum(td::cast(tensors[i], td::f64)) * (1 + i * i);
  for (const Tensor& gradient : tape.gradient(total, tensors)) seen.push_back(gradient);
}

bool has_outer_tape(const RandomProgram& program) {
  return program.is_smooth && program.seed % 4 != 3;
}

// What four calls give, with gradients and identities, and then the state.
Tensors outcome(const RandomProgram& program, td::Mode mode, Nests nests = Nests::none) {
  const std::vector<Variable> variables = program.make_variables();
  const Tensor captured = program.make_input(-1);
  std::minstd_rand random(program.seed + 1);
  td::manual_seed(program.seed);
  const auto function = td::trace(
      [&](const Tensor& x, const Tensor& y, const std::vector<Variable>& passed) {
        return program.run(passed.empty() ? variables : passed, x, y, captured);
      },
      mode, options_for(program, nests));
  Tensors seen;
  Tensors handled{captured};
  for (int call = 0; call < 4; ++call) {
    const OtherSettings settings(call == 2 ? random() : 0);
    const Tensor input = random() % 16 == 0 ? captured : program.make_input(call);
    const Tensor other = random() % 8 == 0 ? input : program.make_input(call + 4);
    std::optional<td::Tape> outer;
    if (has_outer_tape(program)) outer.emplace().watch(input);
    const Tensors results =
        function(input, other, program.seed % 2 == 0 ? variables : std::vector<Variable>());
    seen.insert(seen.end(), results.begin(), results.end());
    if (outer && !results.empty())
      add_gradients(*outer, results, input, variables, random, program.theme, seen);
    if (call < 2) {
      handled.insert(handled.end(), results.begin(), results.end());
      handled.insert(handled.end(), {input, other});
    }
    // Whatever was derived from it is stale.
    if (call == 1) variables[1].assign(-variables[1].value());
    if (random() % 8 == 0) variables[2].set_trainable(!variables[2].trainable());
  }
  // Whether `contiguous` gives its operand hangs on the memory order that a traced branch chose.
  if (program.theme == Theme::network || !program.is_smooth) add_identities(handled, seen);
  seen.insert(seen.end(), variables.begin(), variables.end());
  return seen;
}

// Any NaN is like any other.
bool has_same_bits(const Tensor& a, const Tensor& b) {
  return a.spec() == b.spec() && std::ranges::equal(values(a), values(b), [](double x, double y) {
           return std::isnan(x) ? std::isnan(y) : x == y && std::signbit(x) == std::signbit(y);
         });
}

std::string difference(const std::string& name, const Tensor& actual, const Tensor& expected,
                       size_t number) {
  return name + " gives " + to_string(actual) + "\nfor " + to_string(expected) + ", as number " +
         std::to_string(number);
}

// Empty if the modes agree. A smooth result that cancels to about nothing is measured against 1.
std::string disagreement(const RandomProgram& program) try {
  const Tensors expected = outcome(program, td::Mode::eager);
  const Tensors generated = outcome(program, td::Mode::graph, Nests::generated);
  const Tensors interpreted = outcome(program, td::Mode::graph, Nests::interpreted);
  for (size_t i = 0; i < generated.size(); ++i) {
    if (!has_same_bits(generated[i], interpreted[i]))
      return difference("generated code", generated[i], interpreted[i], i);
  }
  for (const td::Mode mode : {td::Mode::async, td::Mode::replay, td::Mode::graph}) {
    // Nests may reorder a sum, which only a smooth program can bear.
    const Tensors actual =
        mode == td::Mode::graph && program.is_smooth ? generated : outcome(program, mode);
    const bool may_round =
        program.is_smooth && (mode == td::Mode::graph ||
                              (mode == td::Mode::replay &&
                               (has_outer_tape(program) || program.theme == Theme::simulation)));
    for (size_t i = 0; i < expected.size(); ++i) {
      Values own = values(actual[i]);
      Values wanted = values(expected[i]);
      own.push_back(1);
      wanted.push_back(1);
      if (actual[i].shape() != expected[i].shape() ||
          relative_error(own, wanted) > (may_round ? 1e-9 : 0))
        return difference(to_string(mode), actual[i], expected[i], i);
    }
  }
  return "";
} catch (const td::Error& error) {
  return error.what();
}

bool fails(const RandomProgram& program) { return !disagreement(program).empty(); }

std::string report(const RandomProgram& program) {
  std::string text = "seed " + std::to_string(program.seed) + ": " + disagreement(program) +
                     "\n%0: " + to_string(program.make_input(0).spec()) + "\n";
  try {
    program.run(program.make_variables(), program.make_input(0), program.make_input(1),
                program.make_input(2), &text);
  } catch (const td::Error&) {
    text += "(the next one throws)\n";
  }
  return text;
}

unsigned setting(const char* name, unsigned usual) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoul(text) : usual;
}

void check_programs(Theme theme, unsigned usual_count) {
  const std::vector<Kind> kinds = kinds_for(theme);
  const unsigned first = setting("TANDEM_FIRST_PROGRAM", 0);
  for (unsigned seed = first; seed < first + setting("TANDEM_RANDOM_PROGRAMS", usual_count);
       ++seed) {
    const RandomProgram program(seed, kinds, theme);
    CHECK_MESSAGE(!fails(program), report(shrunk(program, fails)));
  }
}

}  // namespace

TEST_CASE("random programs give the same results and state in every mode") {
  check_programs(Theme::network, 500);
}

TEST_CASE("random programs with loops, branches and short axes do so too") {
  check_programs(Theme::simulation, 300);
}

TEST_CASE("a random program finds an op that differs in a trace, and shrinks to it") {
  std::vector<Kind> kinds = kinds_for(Theme::network);
  kinds.push_back({"faulty", true, [](Machine&, const Tensor& a, const Tensor&) {
                     return a + (td::is_tracing() ? 1e-4 : 0);
                   }});
  int found = 0;
  for (unsigned seed = 0; seed < 60; ++seed) {
    const RandomProgram program(seed, kinds);
    if (!fails(program)) continue;
    ++found;
    const RandomProgram smallest = shrunk(program, fails);
    REQUIRE(smallest.instructions.size() == 1);
    CHECK(smallest.largest_side == 1);
    CHECK(report(smallest).find("= faulty(%0, %0)") != std::string::npos);
  }
  CHECK(found > 3);
}
