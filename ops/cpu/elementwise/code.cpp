#include "tandem/ops/cpu/elementwise/code.h"

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/cpu/kernels.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::cpu_backend {
namespace {

using detail::Program;

bool is_conversion(const Op& op) { return &op == &ops::cast || &op == &ops::copy; }

bool has_handler(const Op& op) { return Handler::of(op, Handler::Carried::both, false) != nullptr; }

// Threaded code carries one value, so only the next primitive of a body may read each result.
Program threadable_body(const Op& op, size_t arity) {
  const std::vector<Spec> inputs(arity);
  Program body = Program::of(op, inputs, Spec()).rewritten([](const Op& own) {
    return own.formula != nullptr && !has_handler(own);
  });
  int previous = -1;
  for (int value = 0; value < std::ssize(body.steps); ++value) {
    const Program::Step& step = body.steps[value];
    if (step.kind == Program::Kind::load) continue;
    const auto is_older = [&](int operand) {
      return body.steps[operand].kind == Program::Kind::op && operand != previous;
    };
    if (step.kind == Program::Kind::number || !has_handler(*step.op) ||
        std::ranges::any_of(step.operands, is_older))
      return {};
    previous = value;
  }
  return body;
}

}  // namespace

Code::Code(const Program& program, std::span<const Spec> input_specs)
    : sources(program.loaded_inputs()), last_readers(sources.size()) {
  for (const int input : sources) element_bytes.push_back(size_of(input_specs[input].dtype()));
  const bool may_thread = program.op_count() > 1 && program.layout.numel() >= 32;
  const auto convert = [&](int source, DType from, DType to) {
    return from == to ? source : emit(ops::cast, {source}, from, to, false);
  };
  std::vector<int> registers;
  int loads = 0;
  for (const Program::Step& step : program.steps) {
    if (step.kind == Program::Kind::load) {
      registers.push_back(loads++);
      continue;
    }
    const auto working = [&](DType own) {
      return is_conversion(*step.op) ? own : compute_dtype(own);
    };
    std::vector<int> operands;
    DType dtype = step.dtype;
    for (const int value : step.operands) {
      dtype = program.steps[value].dtype;
      operands.push_back(convert(registers[value], dtype, working(dtype)));
    }
    const int result = emit(*step.op, operands, working(dtype), working(step.dtype), may_thread);
    registers.push_back(convert(result, working(step.dtype), step.dtype));
  }
  for (const int value : program.outputs) outputs.push_back(registers[value]);

  const auto count = static_cast<int>(instructions.size());
  for (int begin = 0, end = 1; begin < count; begin = end++) {
    while (end < count && instructions[begin].can_thread() && instructions[end].can_thread()) ++end;
    segments.push_back({begin, end, {}});
    if (end - begin > 1) segments.back().handlers = threaded(begin, end, input_specs);
  }
}

int Code::emit(const Op& op, std::vector<int> operands, DType input, DType output,
               bool may_thread) {
  const size_t arity = operands.size();
  if (arity > max_arity)
    fail("{}: got {} inputs; an elementwise op takes at most {}", op.name, arity, max_arity);
  const auto result = static_cast<int>(element_bytes.size());
  for (const int operand : operands) last_readers[operand] = result;
  last_readers.push_back(0);
  element_bytes.push_back(size_of(output));
  instructions.push_back({&op, (is_conversion(op) ? conversion : op.routine)(input, output),
                          std::move(operands),
                          may_thread && input == f32 ? threadable_body(op, arity) : Program()});
  return result;
}

std::vector<Code::Link> Code::links_of(int begin, int end) const {
  std::vector<Link> links;
  for (int index = begin; index < end; ++index) {
    const auto& [op, routine, operands, body] = instructions[index];
    const int result = inputs() + index;
    if (op == &ops::multiply_add && index > begin && operands[2] == result - 1 &&
        std::ranges::count(operands, result - 1) == 1) {
      links.push_back({op, operands[2], operands[0], result, operands[1]});
      continue;
    }
    std::vector<int> places;
    for (const Program::Step& step : body.steps) {
      places.push_back(step.kind == Program::Kind::load ? operands[step.input] : unnamed);
      if (step.kind == Program::Kind::op)
        links.push_back({step.op, places[step.operands.front()], places[step.operands.back()]});
    }
    links.back().result = result;
  }
  return links;
}

std::vector<Handler> Code::threaded(int begin, int end, std::span<const Spec> input_specs) const {
  using enum Handler::Carried;
  const auto is_number = [&](int r) {
    return r >= 0 && r < inputs() && memory_extent(input_specs[sources[r]]) == 1;
  };
  const std::vector<Link> links = links_of(begin, end);
  std::vector<Handler> handlers;
  int carried = unnamed;
  for (auto link = links.begin(); link != links.end(); ++link) {
    if (link->left != carried && link->right != carried) {
      carried = is_number(link->left) ? link->right : link->left;
      handlers.push_back({Handler::load(), carried});
    }
    const auto side = link->left == link->right ? both : link->left == carried ? left : right;
    const int other = side == both ? 0 : side == left ? link->right : link->left;
    handlers.push_back({link->factor == unnamed ? Handler::of(*link->op, side, is_number(other))
                                                : Handler::add_product(is_number(link->factor)),
                        other, link->factor});
    carried = link->result;
    // A result is stored unless only the next primitive reads it.
    const auto reads_it = [&](const Link& later) {
      return later.left == carried || later.right == carried || later.factor == carried;
    };
    const bool is_last = link + 1 == links.end();
    if (is_last || (carried != unnamed && (last_readers[carried] >= inputs() + end ||
                                           std::ranges::count(outputs, carried) != 0 ||
                                           std::any_of(link + 2, links.end(), reads_it))))
      handlers.push_back({Handler::store(is_last), carried});
  }
  return handlers;
}

std::vector<Kernel::Overwrite> Code::safe_overwrites() const {
  std::vector<Kernel::Overwrite> pairs;
  for (int output = 0; output < std::ssize(outputs); ++output) {
    for (int r = 0; r < inputs(); ++r) {
      if (last_readers[r] <= outputs[output]) pairs.push_back({output, sources[r]});
    }
  }
  return pairs;
}

}  // namespace tandem::cpu_backend
