// A nest runs a tile of several vectors at a time, one step for all of them and then the next.
#include "tandem/ops/cpu/codegen/nest_vectoriser.h"

#include <bit>

#include "tandem/ops/internal/primitives.h"
#include "tandem/runtime/internal/rounding.h"

namespace tandem::codegen {
namespace {

using nests::Access;
using nests::Buffer;
using nests::Nest;
using nests::Statement;
using nests::Step;
using nests::StepKind;
using nests::Store;
using Kind = Statement::Kind;

constexpr int64_t long_formula = 9;  // In primitives.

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
    // In a short row, the loads that follow would each wait for two stores.
    tail_overlaps_ = nest.is_vectorised && !nest.reduces(last_) &&
                     nest.sizes[last_] > int64_t{3} * lanes_.count() && !works_in_place();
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

  // Procedure says where an output may be in the memory of an input.
  bool may_change(const Store& store, const Step& step) const {
    if (step.kind != StepKind::load) return false;
    const Buffer& source = scope_->buffers[nest_->loads[step.input].buffer];
    const Buffer& target = scope_->buffers[store.buffer];
    return &source == &target ||
           (source.kind == Buffer::Kind::input && target.kind == Buffer::Kind::output &&
            (scope_->loops.empty() || scope_->loops[0]->kind == Kind::range));
  }

  bool works_in_place() const {
    return std::ranges::any_of(nest_->stores, [&](const Store& store) {
      return std::ranges::any_of(nest_->steps,
                                 [&](const Step& step) { return may_change(store, step); });
    });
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
      const int64_t own = scope_->steps.length_of(step);
      live += parts - freed[value];
      freed[last_reads_[value]] += parts;
      most = std::max(most, live + (own >= long_formula ? 2 : 0));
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
                               totals == 0 ? vectors_in_flight(*nest_) : registers);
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
    // Where the totals leave no room for more results, a long body takes several terms at once.
    const int64_t taken = tile_[last_] / lanes * (outer >= 0 ? tile_[order_[outer]] : 1);
    if (totals != 0 && !nest_->reduces(last_) && length > 16) {
      const int64_t most = std::min(
          {int64_t{4}, longest_body / length, std::max<int64_t>(registers / (temporaries + 1), 2)});
      tile_[order_.back()] =
          even_tile(nest_->sizes[order_.back()], std::max<int64_t>(most / taken, 1));
    }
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
          if (axis != last_) continue;
          const int64_t count = std::min(step, extent_[axis] - at);
          if (tail_overlaps_) point.index[axis] -= step - count;
          point.count = static_cast<int>(tail_overlaps_ ? step : count);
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
    if (alternates_ && access.strides[last_] != 0) {
      return known = lanes_.load_alternate(run_of(access, points_[point / 2 * 2]), point % 2 != 0);
    }
    return known = lanes_.load(run_of(access, points_[point]), step.dtype);
  }

  std::array<DType, detail::max_arity> operand_dtypes(const Step& step) const {
    std::array<DType, detail::max_arity> dtypes{};
    for (size_t i = 0; i < step.operands.size(); ++i)
      dtypes[i] = nest_->steps[step.operands[i]].dtype;
    return dtypes;
  }

  bool is_pending(int value) const {
    return nest_->steps[value].kind == StepKind::op &&
           values_[value * points_.size()].parts[0] == none;
  }

  void run_step(int value) {
    if (!is_pending(value)) return;
    const Step& step = nest_->steps[value];
    for (const int operand : step.operands) run_step(operand);
    if (last_ < 0 && scope_->steps.length_of(step) >= long_formula && run_with_its_like(value))
      return;
    const std::array dtypes = operand_dtypes(step);
    const auto at = [&](size_t i, size_t point) { return value_at(step.operands[i], point); };
    scope_->steps.run(lanes_, *step.op,
                      {std::span(dtypes).first(step.operands.size()), at, counts_}, step.dtype,
                      std::span(values_).subspan(value * points_.size(), points_.size()));
  }

  // Scalars that need the same long formula, and wait for no other, share vectors.
  bool run_with_its_like(int first) {
    const std::vector<Step>& steps = nest_->steps;
    const Step& model = steps[first];
    const std::array dtypes = operand_dtypes(model);
    std::vector<int> group;
    std::vector<bool> is_late(steps.size());
    for (int value = first; value < std::ssize(steps); ++value) {
      const Step& step = steps[value];
      if (!is_pending(value)) continue;
      const bool waits = std::ranges::any_of(step.operands, [&](int own) { return is_late[own]; });
      if (!waits && step.op == model.op && step.dtype == model.dtype &&
          operand_dtypes(step) == dtypes)
        group.push_back(value);
      is_late[value] = waits || scope_->steps.length_of(step) >= long_formula;
    }
    if (group.size() < 3) return false;
    for (const int value : group) {
      for (const int operand : steps[value].operands) run_step(operand);
    }
    const size_t width = std::min<size_t>(
        scope_->vector_bytes / Lanes::size_in_registers(model.dtype), std::bit_ceil(group.size()));
    const Lanes lanes(scope_->builder, static_cast<int>(width), scope_->vector_bytes);
    std::vector<int> counts;
    for (size_t done = 0; done < group.size(); done += width)
      counts.push_back(static_cast<int>(std::min(width, group.size() - done)));
    const auto at = [&](size_t i, size_t vector) {
      PoolVector<Id> scalars;
      for (const int value : std::span(group).subspan(vector * width, counts[vector]))
        scalars.push_back(value_at(steps[value].operands[i], 0).parts[0]);
      return lanes.from_scalars(scalars, model.dtype);
    };
    Values results(counts.size());
    scope_->steps.run(lanes, *model.op,
                      {std::span(dtypes).first(model.operands.size()), at, counts}, model.dtype,
                      results);
    for (size_t i = 0; i < group.size(); ++i) {
      const Value& whole = results[i / width];
      values_[group[i]] = {{lanes.scalar(whole, static_cast<int>(i % width)), none}, whole.size};
    }
    return true;
  }

  void accumulate(size_t index) {
    const Store& own = nest_->stores[index];
    const size_t partials = vectors_of_partials();
    const size_t terms = points_.size() * partials / totals_[index].size();
    for (size_t point = 0; point < points_.size(); ++point) {
      Value& total = totals_[index][(point / terms * partials) + (point % terms % partials)];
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

  // Whether each two vectors of the tile may take the even and the odd ones of their elements.
  bool can_alternate() const {
    if (!nest_->is_vectorised || lanes_.count() * 4 != scope_->vector_bytes ||
        extent_[last_] % (int64_t{2} * lanes_.count()) != 0)
      return false;
    const auto is_bf16_run = [&](const Access& access) {
      return access.strides[last_] == 1 && dtype_of(access) == bf16;
    };
    return kept_ == order_.size() && std::ranges::all_of(nest_->stores, is_bf16_run) &&
           std::ranges::all_of(nest_->loads, [&](const Access& load) {
             return load.strides[last_] == 0 || is_bf16_run(load);
           });
  }

  void run_tile() {
    points_ = points(order_.size());
    alternates_ = can_alternate();
    counts_.clear();
    for (const Point& point : points_) counts_.push_back(point.count);
    const auto end = static_cast<int>(nest_->steps.size());
    values_.assign(end * points_.size(), {});
    for (int value = 0; value <= end; ++value) {
      if (value < end) run_step(value);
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
    for (size_t point = 0; point < points_.size(); point += alternates_ ? 2 : 1) {
      const Value value = value_at(own.value, point);
      alternates_ ? lanes_.store_alternate(run_of(own, points_[point]), value,
                                           value_at(own.value, point + 1))
                  : store(lanes_, own, points_[point], value);
    }
  }

  Scope* scope_;
  const Nest* nest_;
  Lanes lanes_;
  int last_;
  Dims order_;  // The axes from the outermost loop to the innermost: first `kept_` kept ones.
  int kept_ = 0;
  Dims tile_;
  bool tail_overlaps_;             // The last vector is whole, and repeats some points.
  std::vector<int> last_reads_;    // By step.
  std::vector<int> store_places_;  // By store: the step that it follows.

  // The present tile.
  Dims looped_, begin_, extent_;
  PoolVector<Point> points_;
  PoolVector<int> counts_;  // Of those.
  bool alternates_ = false;
  Values values_;               // By step, and then by point.
  std::vector<Values> totals_;  // By store.
};

}  // namespace

// Rounding to 16 bits makes each step about twice as long to wait for.
int64_t vectors_in_flight(const Nest& nest) {
  const auto rounds = [](const Step& step) {
    return step.kind == StepKind::op && compute_dtype(step.dtype) != step.dtype;
  };
  return std::ranges::any_of(nest.steps, rounds) ? 8 : 4;
}

void add_nest(Scope& scope, const Nest& nest) { const NestVectoriser vectoriser(scope, nest); }

}  // namespace tandem::codegen
