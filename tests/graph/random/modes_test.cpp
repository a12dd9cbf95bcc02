#include "tandem/tests/graph/random/program.h"

namespace {

// One program in four has some passes off. Only a smooth one gets those that change the rounding.
td::TraceOptions options_for(const RandomProgram& program) {
  std::minstd_rand random(program.seed * 7919UL);
  td::TraceOptions options{.poison_dead_memory = true};
  for (bool* pass : {&options.remove_dead_code, &options.merge_common_subexpressions,
                     &options.fold_constants, &options.fuse_epilogues, &options.fuse_elementwise,
                     &options.reuse_in_place, &options.plan_memory})
    *pass = program.seed % 4 != 1 || random() % 3 != 0;
  options.fold_batch_norm = options.pool_before_pointwise = program.is_smooth;
  if (program.seed % 5 < 2) options.recompute_above_bytes = 0;
  return options;
}

// The results of three calls, and then the state.
Tensors outcome(const RandomProgram& program, td::Mode mode) {
  const std::vector<Variable> variables = program.make_variables();
  td::manual_seed(program.seed);
  const auto function = td::trace([&](const Tensor& x) { return program.run(variables, x); }, mode,
                                  options_for(program));
  Tensors seen;
  for (int call = 0; call < 3; ++call) {
    const Tensor input = program.make_input(call);
    std::optional<td::Tape> outer;
    if (program.is_smooth && program.seed % 2 == 0) outer.emplace().watch(input);
    for (const Tensor& result : function(input)) seen.push_back(result);
    if (outer && !program.instructions.empty())
      seen.push_back(outer->gradient(td::sum(seen.back()), input));
    if (call == 1)
      variables[1].assign(-variables[1].value());  // Whatever was derived from it is stale.
  }
  seen.insert(seen.end(), variables.begin(), variables.end());
  return seen;
}

// Empty if the modes agree. A smooth result that cancels to about nothing is measured against 1.
std::string disagreement(const RandomProgram& program) try {
  const Tensors expected = outcome(program, td::Mode::eager);
  for (const td::Mode mode : {td::Mode::async, td::Mode::replay, td::Mode::graph}) {
    const Tensors actual = outcome(program, mode);
    const bool may_round =
        program.is_smooth &&
        (mode == td::Mode::graph || (mode == td::Mode::replay && program.seed % 2 == 0));
    for (size_t i = 0; i < expected.size(); ++i) {
      Values own = values(actual[i]);
      Values wanted = values(expected[i]);
      own.push_back(1);
      wanted.push_back(1);
      if (actual[i].shape() != expected[i].shape() ||
          relative_error(own, wanted) > (may_round ? 1e-9 : 0))
        return to_string(mode) + " gives " + to_string(actual[i]) + "\nfor " +
               to_string(expected[i]);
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
    program.run(program.make_variables(), program.make_input(0), &text);
  } catch (const td::Error&) {
    text += "(the next one throws)\n";
  }
  return text;
}

unsigned setting(const char* name, unsigned usual) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoul(text) : usual;
}

}  // namespace

TEST_CASE("random programs give the same results and state in every mode") {
  const unsigned first = setting("TANDEM_FIRST_PROGRAM", 0);
  for (unsigned seed = first; seed < first + setting("TANDEM_RANDOM_PROGRAMS", 500); ++seed) {
    const RandomProgram program(seed, all_kinds());
    CHECK_MESSAGE(!fails(program), report(shrunk(program, fails)));
  }
}

TEST_CASE("a random program finds an op that differs in a trace, and shrinks to it") {
  std::vector<Kind> kinds(all_kinds().begin(), all_kinds().end());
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
