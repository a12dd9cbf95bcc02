// From loop nests to instructions. A nest runs a tile of several vectors at a time, one step for
// all of them and then the next, so that no instruction waits for the one before it.
#include <map>
#include <set>

#include "tandem/ops/cpu/codegen/lanes.h"
#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/internal/primitives.h"

namespace tandem::codegen {
namespace {

using detail::Program;
using nests::Access;
using nests::Buffer;
using nests::Nest;
using nests::Statement;
using nests::Step;
using nests::StepKind;
using nests::Store;
using Kind = Statement::Kind;

// What the nests of a procedure share.
struct Scope {
  const Program& formula_of(const Op& op, size_t arity, DType dtype) {
    Program& body = formulas[{&op, dtype}];
    if (!body.steps.empty()) return body;
    std::vector<int> operands(arity);
    for (int i = 0; i < std::ssize(operands); ++i) operands[i] = body.load(i, dtype);
    body.outputs = {op.formula(body, operands, dtype)};
    return body;
  }

  const std::vector<Buffer>& buffers;
  int vector_bytes;
  Builder builder = {};
  std::vector<Id> variables = std::vector(buffers.size(), none);  // Their present values.
  std::vector<const Statement*> loops = {};                       // Those that are open.
  int edition = 0;                                                // Each nest has another.
  std::map<std::pair<const Op*, DType>, Program> formulas = {};
};

int lanes_of(const Nest& nest, int vector_bytes) {
  if (!nest.is_vectorised) return 1;
  const int last = nest.sizes.size() - 1;
  const int64_t most = nest.reduces(last) ? nest.partials : nest.lanes_to_cover(last);
  return static_cast<int>(std::min(most, nest.lanes(vector_bytes)));
}

// The fewest equal tiles of at most `most` items that cover `count`.
int64_t even_tile(int64_t count, int64_t most) { return ceil_div(count, ceil_div(count, most)); }

class NestVectoriser {
 public:
  NestVectoriser(Scope& scope, const Nest& nest)
      : scope_(&scope),
        nest_(&nest),
        lanes_(scope.builder, lanes_of(nest, scope.vector_bytes), scope.vector_bytes),
        last_(nest.sizes.size() - 1),
        tile_(Dims::filled(last_ + 1, 1)),
        begin_(Dims::filled(last_ + 1, 0)),
        extent_(tile_) {
    --scope.edition;
    for (const bool reduced : {false, true}) {
      if (reduced) kept_ = order_.size();
      for (int axis = 0; axis <= last_; ++axis) {
        if (nest.reduces(axis) == reduced) order_.push_back(axis);
      }
    }
    find_last_reads();
    if (last_ >= 0) choose_tile();
    walk(0);
  }

 private:
  // One vector of a tile.
  struct Point {
    Dims index;
    int count;
  };
  using Values = PoolVector<Value>;  // By point.

  bool reduces_lanes() const { return nest_->is_vectorised && nest_->reduces(last_); }

  void find_last_reads() {
    const std::vector<Step>& steps = nest_->steps;
    last_reads_.assign(steps.size(), 0);
    for (int value = 0; value < std::ssize(steps); ++value) {
      for (const int operand : steps[value].operands) last_reads_[operand] = value;
    }
    for (const Store& store : nest_->stores) {
      const auto end = static_cast<int>(steps.size());
      int place = store.reducer != nullptr ? end : store.value;
      for (int value = 0; value < end; ++value) {
        if (may_change(store, steps[value])) place = std::max(place, last_reads_[value]);
      }
      store_places_.push_back(place);
    }
    for (size_t i = 0; i < store_places_.size(); ++i) {
      int& last = last_reads_[nest_->stores[i].value];
      last = std::max(last, store_places_[i]);
    }
  }

  // Outside loops, an output may be in the memory of an input.
  bool may_change(const Store& store, const Step& step) const {
    if (step.kind != StepKind::load) return false;
    const Buffer& source = scope_->buffers[nest_->loads[step.input].buffer];
    const Buffer& target = scope_->buffers[store.buffer];
    return &source == &target ||
           (source.kind == Buffer::Kind::input && target.kind == Buffer::Kind::output &&
            (scope_->loops.empty() || scope_->loops[0]->kind == Kind::range));
  }

  // The registers that one vector needs at once, and its instructions, roughly.
  std::pair<int64_t, int64_t> needs() {
    const std::vector<Step>& steps = nest_->steps;
    std::vector<int> freed(steps.size() + 1);
    int64_t live = 0, most = 0, length = 1;
    for (int value = 0; value < std::ssize(steps); ++value) {
      const Step& step = steps[value];
      if (step.kind != StepKind::op) continue;
      const int parts = lanes_.parts(Lanes::size_in_registers(step.dtype));
      const int64_t own = step.op->formula == nullptr
                              ? 1
                              : scope_->formula_of(*step.op, step.operands.size(), f32).op_count();
      live += parts - freed[value];
      freed[last_reads_[value]] += parts;
      most = std::max(most, live + (own > 8 ? 2 : 0));
      length += own * parts;
    }
    return {most, length};
  }

  void choose_tile() {
    constexpr int64_t registers = 12;
    constexpr int64_t longest_body = 600;
    const auto [temporaries, length] = needs();
    int64_t totals = 0;
    for (const Store& store : nest_->stores) {
      if (store.reducer != nullptr)
        totals += lanes_.parts(Lanes::size_in_registers(dtype_of(store)));
    }
    int64_t vectors = std::min(registers / std::max<int64_t>(temporaries + totals, 1),
                               totals == 0 ? 4 : registers);
    vectors = std::max<int64_t>(std::min(vectors, longest_body / length), 1);
    const int outer = kept_ - (nest_->reduces(last_) ? 1 : 2);
    const int64_t lanes = lanes_.count();
    if (nest_->reduces(last_)) {
      tile_[last_] = nest_->partials;
    } else {
      // Two vectors across leave most for the rows, which share what those load.
      const int64_t across =
          outer < 0 || totals == 0
              ? std::min<int64_t>(vectors, 8)
              : std::max(std::min<int64_t>(vectors, 2), vectors / nest_->sizes[order_[outer]]);
      tile_[last_] = lanes * even_tile(ceil_div(nest_->sizes[last_], lanes), across);
    }
    vectors = std::max<int64_t>(vectors / (tile_[last_] / lanes), 1);
    if (outer >= 0) tile_[order_[outer]] = even_tile(nest_->sizes[order_[outer]], vectors);
  }

  DType dtype_of(const Access& access) const { return scope_->buffers[access.buffer].spec.dtype(); }

  // Of the first `levels` axes in running order.
  PoolVector<Point> points(int levels) const {
    PoolVector<Point> all{{begin_, 1}};
    for (const int64_t axis : std::span(order_.begin(), levels)) {
      const int64_t step = axis == last_ ? lanes_.count() : 1;
      for (const Point& outer : std::exchange(all, {})) {
        for (int64_t at = 0; at < extent_[axis]; at += step) {
          Point& point = all.emplace_back(outer);
          point.index[axis] += at;
          if (axis == last_) point.count = static_cast<int>(std::min(step, extent_[axis] - at));
        }
      }
    }
    return all;
  }

  Run run_of(const Access& access, const Point& point) {
    const int64_t size = size_of(dtype_of(access));
    Address address{access.buffer, none, access.offset * size};
    int depth = 0;
    const auto follow = [&](int64_t stride) {
      if (stride != 0)
        address.cursor = scope_->builder.cursor(depth, address.cursor, stride * size);
      ++depth;
    };
    for (const Statement* loop : scope_->loops) {
      const int64_t stride = access.by_loop[depth];
      if (loop->is_reversed) address.displacement += (loop->count - 1) * stride * size;
      follow(loop->is_reversed ? -stride : stride);
    }
    const int outside = depth;
    for (const int64_t axis : looped_) follow(access.strides[axis] * tile_[axis]);
    for (int axis = 0; axis <= last_; ++axis)
      address.displacement += point.index[axis] * access.strides[axis] * size;
    const bool never_changes = scope_->buffers[access.buffer].kind == Buffer::Kind::input;
    return {address, last_ < 0 ? 0 : access.strides[last_], point.count, scope_->edition,
            never_changes ? 0 : outside};
  }

  void walk(int level) {
    if (level == kept_ && level < order_.size()) start_totals();
    if (level == order_.size()) {
      run_tile();
      return;
    }
    const int64_t axis = order_[level];
    const int64_t tiles = nest_->sizes[axis] / tile_[axis];
    begin_[axis] = 0;
    extent_[axis] = tile_[axis];
    if (tiles > 1) {
      looped_.push_back(axis);
      set_totals(scope_->builder.open(Kind::repeat, tiles, total_ids()));
      walk(level + 1);
      set_totals(scope_->builder.close(total_ids()));
      looped_.erase(looped_.size() - 1);
    } else if (tiles == 1) {
      walk(level + 1);
    }
    begin_[axis] = tiles * tile_[axis];
    extent_[axis] = nest_->sizes[axis] - begin_[axis];
    if (extent_[axis] != 0) walk(level + 1);
    if (level == kept_) store_totals();
  }

  int64_t vectors_of_partials() const {
    return reduces_lanes() ? nest_->partials / lanes_.count() : 1;
  }

  void start_totals() {
    const size_t count = points(kept_).size() * vectors_of_partials();
    for (const Store& store : nest_->stores) {
      totals_.emplace_back(store.reducer != nullptr ? count : 0,
                           lanes_.number(store.start, dtype_of(store)));
    }
  }

  void for_each_total_id(const auto& visit) {
    for (Values& totals : totals_) {
      for (Value& total : totals)
        std::for_each_n(total.parts.begin(), lanes_.parts(total.size), visit);
    }
  }
  std::vector<Id> total_ids() {
    std::vector<Id> ids;
    for_each_total_id([&](Id id) { ids.push_back(id); });
    return ids;
  }
  void set_totals(const std::vector<Id>& ids) {
    auto next = ids.begin();
    for_each_total_id([&](Id& id) { id = *next++; });
  }

  Value combined(const Lanes& lanes, const Store& store, Value total, Value value) const {
    const DType dtype = dtype_of(store);
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): every reducer has instructions
    return *lanes.primitive(*store.reducer, std::array{total, value}, dtype, dtype);
  }

  Id folded(const Store& store, std::span<Value> partials) const {
    for (size_t half = partials.size() / 2; half > 0; half /= 2) {
      for (size_t i = 0; i < half; ++i)
        partials[i] = combined(lanes_, store, partials[i], partials[i + half]);
    }
    Value total = partials[0];
    for (int half = lanes_.count() / 2; half > 0; half /= 2) {
      const Lanes fewer(scope_->builder, half, scope_->vector_bytes);
      total = combined(fewer, store, total, lanes_.upper_half(total, half));
    }
    return lanes_.scalar(total);
  }

  void store(const Lanes& lanes, const Store& store, const Point& point, Value value) {
    if (scope_->buffers[store.buffer].is_variable()) {
      scope_->variables[store.buffer] = value.parts[0];
    } else {
      lanes.store(run_of(store, point), dtype_of(store), value);
    }
  }

  void store_totals() {
    const Lanes one(scope_->builder, 1, scope_->vector_bytes);
    const PoolVector<Point> kept = points(kept_);
    const size_t each = vectors_of_partials();
    for (size_t i = 0; i < totals_.size(); ++i) {
      const Store& own = nest_->stores[i];
      for (size_t at = 0; at < totals_[i].size() / each; ++at) {
        if (reduces_lanes()) {
          const Id total = folded(own, std::span(totals_[i]).subspan(at * each, each));
          store(one, own, kept[at], {{total, none}, totals_[i][0].size});
        } else {
          store(lanes_, own, kept[at], totals_[i][at]);
        }
      }
    }
    totals_.clear();
  }

  // A load is made when it is first needed, so that a tile's loads are not all held at once.
  Value value_at(int value, size_t point) {
    Value& known = values_[(value * points_.size()) + point];
    const Step& step = nest_->steps[value];
    if (known.parts[0] != none) return known;
    if (step.kind == StepKind::number) return known = lanes_.number(step.number, step.dtype);
    const Access& access = nest_->loads[step.input];
    if (scope_->buffers[access.buffer].is_variable())
      return known = lanes_.splat(scope_->variables[access.buffer], step.dtype);
    return known = lanes_.load(run_of(access, points_[point]), step.dtype);
  }

  // `operand(i, point)` gives the values. For a formula, it runs each of its primitives in turn.
  void apply(const Op& op, std::span<const DType> dtypes, DType output, const auto& operand,
             std::span<Value> results) {
    const DType input = dtypes.back();
    const auto operands_at = [&](size_t point) {
      std::array<Value, detail::max_arity> x;
      for (size_t i = 0; i < dtypes.size(); ++i) x[i] = operand(i, point);
      return x;
    };
    if (op.formula != nullptr && (is_float(input) || input == i32)) {
      expand(op, dtypes.size(), input, operand, results);
      for (size_t point = 0; point < results.size() && op.expression != nullptr; ++point) {
        const std::array x = operands_at(point);
        results[point] = lanes_.completed(results[point], op.routine(input, output),
                                          std::span(x).first(dtypes.size()), points_[point].count);
      }
      return;
    }
    for (size_t point = 0; point < results.size(); ++point) {
      const std::array all = operands_at(point);
      const auto x = std::span(all).first(dtypes.size());
      const std::optional<Value> direct = lanes_.primitive(op, x, input, output);
      results[point] =
          direct ? *direct
                 : lanes_.call((op.routine != nullptr ? op.routine : cpu_backend::conversion)(
                                   input, output),
                               x, dtypes, output, points_[point].count);
    }
  }

  using Operands = std::function<Value(size_t, size_t)>;

  void expand(const Op& op, size_t arity, DType dtype, const Operands& operand,
              std::span<Value> results) {
    const Program& body = scope_->formula_of(op, arity, dtype);
    const size_t count = results.size();
    Values values(body.steps.size() * count);
    const auto value_of = [&](int value, size_t point) {
      const Step& step = body.steps[value];
      if (step.kind == StepKind::number) return lanes_.number(step.number, step.dtype);
      return step.kind == StepKind::load ? operand(step.input, point)
                                         : values[(value * count) + point];
    };
    for (size_t value = 0; value < body.steps.size(); ++value) {
      const Step& step = body.steps[value];
      if (step.kind != StepKind::op) continue;
      std::array<DType, 3> dtypes{};
      for (size_t i = 0; i < step.operands.size(); ++i)
        dtypes[i] = body.steps[step.operands[i]].dtype;
      apply(
          *step.op, std::span(dtypes).first(step.operands.size()), step.dtype,
          [&](size_t i, size_t point) { return value_of(step.operands[i], point); },
          std::span(values).subspan(value * count, count));
    }
    for (size_t point = 0; point < count; ++point)
      results[point] = value_of(body.outputs[0], point);
  }

  // A 16-bit step is that of f32, rounded.
  void run_step(int value) {
    const Step& step = nest_->steps[value];
    const bool converts = step.op == &ops::cast || step.op == &ops::copy;
    const auto working = [&](DType dtype) { return converts ? dtype : compute_dtype(dtype); };
    std::array<DType, detail::max_arity> dtypes{};
    for (size_t i = 0; i < step.operands.size(); ++i)
      dtypes[i] = working(nest_->steps[step.operands[i]].dtype);
    const auto results = std::span(values_).subspan(value * points_.size(), points_.size());
    apply(
        *step.op, std::span(dtypes).first(step.operands.size()), working(step.dtype),
        [&](size_t i, size_t point) { return value_at(step.operands[i], point); }, results);
    for (Value& result : results) result = converts ? result : lanes_.rounded(result, step.dtype);
  }

  void accumulate(size_t index) {
    const Store& own = nest_->stores[index];
    const size_t across = reduces_lanes() ? ceil_div(extent_[last_], lanes_.count()) : 1;
    for (size_t point = 0; point < points_.size(); ++point) {
      Value& total = totals_[index][(point / across * vectors_of_partials()) + (point % across)];
      const Value value = value_at(own.value, point);
      // NOLINTBEGIN(bugprone-unchecked-optional-access): fma has an instruction
      const Value next =
          own.factor < 0
              ? combined(lanes_, own, total, value)
              : *lanes_.primitive(ops::fma, std::array{value, value_at(own.factor, point), total},
                                  dtype_of(own), dtype_of(own));
      // NOLINTEND(bugprone-unchecked-optional-access)
      total = reduces_lanes() ? lanes_.first_lanes(next, total, points_[point].count) : next;
    }
  }

  void run_tile() {
    points_ = points(order_.size());
    const auto end = static_cast<int>(nest_->steps.size());
    values_.assign(end * points_.size(), {});
    for (int value = 0; value <= end; ++value) {
      if (value < end && nest_->steps[value].kind == StepKind::op) run_step(value);
      for (size_t i = 0; i < store_places_.size(); ++i) {
        if (store_places_[i] != value) continue;
        nest_->stores[i].reducer != nullptr ? accumulate(i) : store_plainly(i);
      }
    }
  }

  void store_plainly(size_t index) {
    const Store& own = nest_->stores[index];
    for (int value = 0; value < std::ssize(nest_->steps); ++value) {
      if (!may_change(own, nest_->steps[value])) continue;
      for (size_t point = 0; point < points_.size(); ++point) value_at(value, point);
    }
    for (size_t point = 0; point < points_.size(); ++point)
      store(lanes_, own, points_[point], value_at(own.value, point));
  }

  Scope* scope_;
  const Nest* nest_;
  Lanes lanes_;
  int last_;
  Dims order_;  // The axes from the outermost loop to the innermost: first `kept_` kept ones.
  int kept_ = 0;
  Dims tile_;
  std::vector<int> last_reads_;    // By step.
  std::vector<int> store_places_;  // By store: the step that it follows.

  // The present tile.
  Dims looped_, begin_, extent_;
  PoolVector<Point> points_;
  Values values_;               // By step, and then by point.
  std::vector<Values> totals_;  // By store.
};

class Vectoriser {
 public:
  Vectoriser(const nests::Procedure& procedure, int vector_bytes)
      : scope_{procedure.buffers, vector_bytes}, last_loads_(procedure.buffers.size()) {
    nests::for_each_nest(procedure.statements, [&](const Nest& nest, const auto&) {
      ++nests_;
      for (const Access& load : nest.loads) last_loads_[load.buffer] = nests_;
    });
    nests_ = 0;
    add(procedure.statements);
  }

  Function finish() { return scope_.builder.finish(); }

 private:
  void add(const nests::Statements& statements) {
    for (const Statement& statement : statements) {
      if (statement.kind != Kind::nest) {
        add_loop(statement);
        continue;
      }
      ++nests_;
      const NestVectoriser nest(scope_, statement.nest);
    }
  }

  // A branch is a loop that ends after one turn.
  void add_loop(const Statement& loop) {
    std::vector<Id>& variables = scope_.variables;
    std::set<int> written;
    int end = nests_;
    nests::for_each_nest(loop.body, [&](const Nest& nest, const auto&) {
      ++end;
      for (const Access& store : nest.stores) {
        if (scope_.buffers[store.buffer].is_variable()) written.insert(store.buffer);
      }
    });
    const Lanes one(scope_.builder, 1, scope_.vector_bytes);
    std::vector<int> carried;
    if (loop.flag >= 0) carried.push_back(loop.flag);
    std::ranges::copy_if(written, std::back_inserter(carried), [&](int id) {
      return id != loop.flag && (variables[id] != none || last_loads_[id] > end);
    });
    const auto values = [&] {
      std::vector<Id> ids;
      for (const int id : carried) {
        ids.push_back(variables[id] != none
                          ? variables[id]
                          : one.number(0, scope_.buffers[id].spec.dtype()).parts[0]);
      }
      return ids;
    };
    const auto set = [&](const std::vector<Id>& ids) {
      for (size_t i = 0; i < ids.size(); ++i) variables[carried[i]] = ids[i];
    };
    set(scope_.builder.open(loop.kind, loop.count, values()));
    scope_.loops.push_back(&loop);
    add(loop.body);
    scope_.loops.pop_back();
    const std::vector<Id> lasts = scope_.builder.close(values());
    for (const int id : written) variables[id] = none;
    set(lasts);
  }

  Scope scope_;
  std::vector<int> last_loads_;  // By buffer: the number of the last nest that loads it.
  int nests_ = 0;
};

}  // namespace

Function vectorise(const nests::Procedure& procedure, int vector_bytes) {
  return Vectoriser(procedure, vector_bytes).finish();
}

}  // namespace tandem::codegen
