#include "tandem/graph/internal/planner.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <utility>

namespace tandem {
namespace {

std::vector<size_t> sorted_by(std::span<const Lifetime> buffers, const auto& key) {
  std::vector<size_t> order(buffers.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {},
                           [&](size_t index) { return std::invoke(key, buffers[index]); });
  return order;
}

// For each buffer, the others that are live with it.
std::vector<std::vector<uint32_t>> neighbours_of(std::span<const Lifetime> buffers) {
  std::vector<std::vector<uint32_t>> neighbours(buffers.size());
  std::vector<uint32_t> live;
  for (const size_t index : sorted_by(buffers, &Lifetime::first)) {
    std::erase_if(live, [&](size_t other) { return buffers[other].last < buffers[index].first; });
    neighbours[index] = live;
    for (const size_t other : live) neighbours[other].push_back(index);
    live.push_back(index);
  }
  return neighbours;
}

// Puts each buffer in turn at the lowest offset that is free for its whole life.
MemoryPlan place_in_order(std::span<const Lifetime> buffers, const std::vector<size_t>& order) {
  constexpr int64_t unplaced = -1;
  MemoryPlan plan{std::vector<int64_t>(buffers.size(), unplaced)};
  const std::vector<std::vector<uint32_t>> neighbours = neighbours_of(buffers);
  std::vector<std::pair<int64_t, int64_t>> taken;
  for (const size_t index : order) {
    taken.clear();
    for (const size_t other : neighbours[index]) {
      if (plan.offsets[other] != unplaced)
        taken.emplace_back(plan.offsets[other], plan.offsets[other] + buffers[other].bytes);
    }
    std::ranges::sort(taken);
    int64_t offset = 0;
    for (const auto& [begin, end] : taken) {
      if (begin - offset >= buffers[index].bytes) break;
      offset = std::max(offset, end);
    }
    plan.offsets[index] = offset;
    plan.bytes = std::max(plan.bytes, offset + buffers[index].bytes);
  }
  return plan;
}

// Fills the arena from the bottom. Next is always the buffer that can lie lowest on those placed,
// and among equals, the earliest in `waiting`.
MemoryPlan place_lowest_first(std::span<const Lifetime> buffers, std::vector<size_t> waiting) {
  MemoryPlan plan{std::vector<int64_t>(buffers.size())};
  while (!waiting.empty()) {
    const auto lowest =
        std::ranges::min_element(waiting, {}, [&](size_t index) { return plan.offsets[index]; });
    const Lifetime& placed = buffers[*lowest];
    const int64_t top = plan.offsets[*lowest] + placed.bytes;
    plan.bytes = std::max(plan.bytes, top);
    waiting.erase(lowest);
    for (const size_t index : waiting) {
      if (buffers[index].first <= placed.last && placed.first <= buffers[index].last)
        plan.offsets[index] = std::max(plan.offsets[index], top);
    }
  }
  return plan;
}

bool is_near_bound(const MemoryPlan& plan, int64_t bound) {
  return plan.bytes - bound <= bound / 100;
}

// Largest first is usually at the bound. Where it is not, a search fills from the bottom, longest
// life first, and each try gives more weight to the buffers that stuck out above the bound.
MemoryPlan search_for_plan(std::span<const Lifetime> buffers) {
  constexpr size_t most_tries = 300;
  constexpr size_t most_pairs = 50'000'000;  // A try looks at every pair of buffers.
  const int64_t bound = memory_bound(buffers);
  std::vector<size_t> order =
      sorted_by(buffers, [](const Lifetime& buffer) { return -buffer.bytes; });
  MemoryPlan best = place_in_order(buffers, order);

  std::vector<double> weights;
  for (const Lifetime& buffer : buffers) weights.push_back(buffer.last - buffer.first + 1);
  std::minstd_rand random;
  const size_t tries = std::min(most_tries, most_pairs / ((buffers.size() * buffers.size()) + 1));
  for (size_t tried = 0; tried < tries && !is_near_bound(best, bound); ++tried) {
    std::ranges::stable_sort(order, {}, [&](size_t index) { return -weights[index]; });
    const MemoryPlan plan = place_lowest_first(buffers, order);
    if (plan.bytes < best.bytes) best = plan;
    for (const size_t index : order) {
      if (plan.offsets[index] + buffers[index].bytes > bound)
        weights[index] *= 1 + (static_cast<double>(random() % 1000) / 2000);
    }
  }
  return best;
}

// The free ranges of an arena that grows at its top.
class Gaps {
 public:
  int64_t top() const { return top_; }

  // From the smallest range that fits.
  int64_t take(int64_t bytes) {
    const auto fitting = by_size_.lower_bound({bytes, 0});
    if (fitting != by_size_.end()) {
      const auto [size, offset] = *fitting;
      remove(offset);
      add(offset + bytes, size - bytes);
      return offset;
    }
    const int64_t offset = remove_ending_at(top_);
    top_ = offset + bytes;
    return offset;
  }

  void give(int64_t offset, int64_t bytes) {
    if (bytes == 0) return;
    const int64_t end =
        offset + bytes + (sizes_.contains(offset + bytes) ? remove(offset + bytes) : 0);
    const int64_t begin = remove_ending_at(offset);
    add(begin, end - begin);
  }

 private:
  void add(int64_t offset, int64_t bytes) {
    if (bytes == 0) return;
    sizes_.emplace(offset, bytes);
    by_size_.emplace(bytes, offset);
  }

  int64_t remove(int64_t offset) {
    const int64_t bytes = sizes_.extract(offset).mapped();
    by_size_.erase({bytes, offset});
    return bytes;
  }

  // Gives where the range began, or `end` if there is none.
  int64_t remove_ending_at(int64_t end) {
    const auto next = sizes_.lower_bound(end);
    if (next == sizes_.begin()) return end;
    const auto [offset, bytes] = *std::prev(next);
    return offset + bytes == end ? end - remove(offset) : end;
  }

  std::map<int64_t, int64_t> sizes_;               // By offset.
  std::set<std::pair<int64_t, int64_t>> by_size_;  // With their offsets.
  int64_t top_ = 0;
};

// As an allocator would, step by step. It takes near-linear time, however many are live at once.
MemoryPlan place_in_time(std::span<const Lifetime> buffers) {
  MemoryPlan plan{std::vector<int64_t>(buffers.size())};
  const std::vector<size_t> by_last = sorted_by(buffers, &Lifetime::last);
  auto dying = by_last.begin();
  Gaps gaps;
  for (const size_t index : sorted_by(
           buffers, [](const Lifetime& buffer) { return std::pair(buffer.first, -buffer.last); })) {
    for (; buffers[*dying].last < buffers[index].first; ++dying)
      gaps.give(plan.offsets[*dying], buffers[*dying].bytes);
    plan.offsets[index] = gaps.take(buffers[index].bytes);
  }
  plan.bytes = gaps.top();
  return plan;
}

// The search's time grows with the pairs of buffers that are live together.
int64_t live_pairs(std::span<const Lifetime> buffers) {
  std::vector<int> lasts;
  for (const Lifetime& buffer : buffers) lasts.push_back(buffer.last);
  std::ranges::sort(lasts);
  int64_t pairs = std::ssize(buffers) * (std::ssize(buffers) - 1) / 2;
  for (const Lifetime& buffer : buffers)
    pairs -= std::ranges::lower_bound(lasts, buffer.first) - lasts.begin();
  return pairs;
}

}  // namespace

int64_t memory_bound(std::span<const Lifetime> buffers) {
  std::vector<std::pair<int, int64_t>> changes;
  for (const Lifetime& buffer : buffers) {
    changes.emplace_back(buffer.first, buffer.bytes);
    changes.emplace_back(buffer.last + 1, -buffer.bytes);
  }
  std::ranges::sort(changes);
  int64_t live = 0;
  int64_t most = 0;
  for (const auto& change : changes) most = std::max(most, live += change.second);
  return most;
}

// The search gets a budget in proportion to the buffers. Past it, it takes only the largest ones,
// and the rest get a part of the arena to themselves.
MemoryPlan plan_memory(std::span<const Lifetime> buffers) {
  const int64_t most_pairs = 128 * std::ssize(buffers);
  if (live_pairs(buffers) <= most_pairs) return search_for_plan(buffers);
  const MemoryPlan quick = place_in_time(buffers);
  if (is_near_bound(quick, memory_bound(buffers))) return quick;

  const std::vector<size_t> order =
      sorted_by(buffers, [](const Lifetime& buffer) { return -buffer.bytes; });
  std::vector<Lifetime> sorted;
  sorted.reserve(order.size());
  for (const size_t index : order) sorted.push_back(buffers[index]);
  const auto fits_budget = [&](const Lifetime& last) {
    return live_pairs(std::span<const Lifetime>(sorted.data(), &last + 1)) <= most_pairs;
  };
  const auto large =
      static_cast<size_t>(std::ranges::partition_point(sorted, fits_budget) - sorted.begin());
  const MemoryPlan lower = search_for_plan(std::span(sorted).first(large));
  const MemoryPlan upper = place_in_time(std::span(sorted).subspan(large));
  MemoryPlan plan{std::vector<int64_t>(buffers.size()), lower.bytes + upper.bytes};
  for (size_t i = 0; i < order.size(); ++i)
    plan.offsets[order[i]] = i < large ? lower.offsets[i] : lower.bytes + upper.offsets[i - large];
  return plan.bytes < quick.bytes ? plan : quick;
}

}  // namespace tandem
