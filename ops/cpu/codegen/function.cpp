#include "tandem/ops/cpu/codegen/function.h"

#include "tandem/runtime/internal/hash.h"

namespace tandem::codegen {

size_t Builder::Hash::operator()(const Instruction& instruction) const {
  auto hash = static_cast<uint64_t>(instruction.opcode);
  for (const int64_t word : std::initializer_list<int64_t>{
           instruction.operands[0], instruction.operands[1], instruction.immediate,
           instruction.address.buffer, instruction.address.displacement, instruction.edition})
    hash = detail::quick_mix(hash, word);
  return hash;
}

Id Builder::add(const Instruction& instruction, int depth) {
  const auto id = static_cast<Id>(homes_.size());
  function_.instructions.push_back(instruction);
  homes_.push_back({depth, blocks_[depth].loop});
  if (instruction.opcode > Opcode::phi) blocks_[depth].order.push_back(id);
  return id;
}

Id Builder::value(const Instruction& instruction, int least_depth) {
  Id& known = known_.try_emplace(instruction, none).first->second;
  if (known != none && homes_[known].depth <= depth() &&
      blocks_[homes_[known].depth].loop == homes_[known].loop)
    return known;
  for (const Id operand : instruction.operands) {
    if (operand != none) least_depth = std::max(least_depth, homes_[operand].depth);
  }
  if (const int cursor = instruction.address.cursor; cursor != none)
    least_depth = std::max(least_depth, loop_depths_[function_.cursors[cursor].loop]);
  return known = add(instruction, least_depth);
}

Id Builder::effect(const Instruction& instruction) {
  return effects_.emplace_back(add(instruction, depth()));
}

int64_t Builder::add_call(const Call& call) {
  function_.calls.push_back(call);
  return std::ssize(function_.calls) - 1;
}

int Builder::cursor(int depth, int parent, int64_t stride) {
  const int loop = blocks_[depth + 1].loop;
  std::vector<int>& own = function_.loops[loop].cursors;
  for (const int id : own) {
    if (function_.cursors[id].parent == parent && function_.cursors[id].stride == stride) return id;
  }
  function_.cursors.push_back({loop, parent, stride});
  return own.emplace_back(function_.cursors.size() - 1);
}

std::vector<Id> Builder::open(nests::Statement::Kind kind, int64_t count,
                              std::span<const Id> firsts) {
  blocks_.push_back({static_cast<int>(function_.loops.size())});
  loop_depths_.push_back(depth());
  Loop& loop = function_.loops.emplace_back(Loop{kind, count});
  std::vector<Id> values;
  for (const Id first : firsts) {
    values.push_back(add({Opcode::phi, (*this)[first].size, (*this)[first].bytes}, depth()));
    loop.phis.push_back({first, values.back()});
  }
  return values;
}

std::vector<Id> Builder::close(std::span<const Id> nexts) {
  const Block body = std::move(blocks_.back());
  blocks_.pop_back();
  effect({.opcode = Opcode::begin, .immediate = body.loop});
  blocks_.back().order.insert(blocks_.back().order.end(), body.order.begin(), body.order.end());
  effect({.opcode = Opcode::end, .immediate = body.loop});
  std::vector<Id> lasts;
  for (Loop::Phi& phi : function_.loops[body.loop].phis) {
    phi.next = nexts[lasts.size()];
    phi.last = lasts.emplace_back(add(Instruction((*this)[phi.value]), depth()));
  }
  return lasts;
}

Function Builder::finish() {
  function_.order = std::move(blocks_[0].order);
  // An operand comes before its reader, so one pass finds the values that nothing needs.
  std::vector<bool> is_needed(homes_.size());
  for (const Id id : effects_) is_needed[id] = true;
  for (const Loop& loop : function_.loops) {
    for (const Loop::Phi& phi : loop.phis) is_needed[phi.first] = is_needed[phi.next] = true;
  }
  for (Id id = static_cast<Id>(is_needed.size()) - 1; id >= 0; --id) {
    for (const Id operand : (*this)[id].operands) {
      if (operand != none && is_needed[id]) is_needed[operand] = true;
    }
  }
  std::erase_if(function_.order, [&](Id id) { return !is_needed[id]; });
  return std::move(function_);
}

}  // namespace tandem::codegen
